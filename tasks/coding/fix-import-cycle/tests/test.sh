#!/bin/bash
reward=1
# Usage: expect OUTPUT COMMAND...
expect() {
    local found
    found=$(timeout 10 "${@:2}" 2>&1)
    [ "$found" = "$1" ] || { reward=0; printf '%s\nexpected: %s\nfound: %s\n' "${*:2}" "$1" "$found"; }
}

expect "member two ['Atlas', 'Dictionary']" python3 -m library.main
expect "['Cookbook'] member one" python3 -c 'from library.members import *; print(loans_of(2), name_of(1))'
expect "member one" python3 -c 'from library.books import borrower; print(borrower("Atlas"))'
echo $reward >/logs/verifier/reward.txt
