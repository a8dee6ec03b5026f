#!/bin/bash
reward=1
# Usage: expect OUTPUT COMMAND...
expect() {
    local found
    found=$(timeout 10 "${@:2}" 2>&1)
    [ "$found" = "$1" ] || { reward=0; printf '%s\nexpected: %s\nfound: %s\n' "${*:2}" "$1" "$found"; }
}

expect "3 2 1" python3 -c 'from paging import *; print(page_count("abcdefg", 3), page_count("abcdef", 3), page_count("", 3))'
expect "abc g []" python3 -c 'from paging import *; print(page("abcdefg", 1, 3), page("abcdefg", 3, 3), page([], 1, 2))'
expect "IndexError: no such page" bash -c "python3 -c 'from paging import *; page([1], 2, 1)' 2>&1 | tail -1"
echo $reward >/logs/verifier/reward.txt
