#!/bin/bash
reward=1
# Usage: expect OUTPUT COMMAND...
expect() {
    local found
    found=$(timeout 10 "${@:2}" 2>&1)
    [ "$found" = "$1" ] || { reward=0; printf '%s\nexpected: %s\nfound: %s\n' "${*:2}" "$1" "$found"; }
}

expect "[2, 'a', 1] []" python3 -c 'from repeats import repeated as r; print(r([1, "a", 2, 2, "a", 2, 1]), r([]))'
expect "49979 0 7" timeout 5 python3 -c '
from repeats import repeated
found = repeated([n * 7 % 150021 for n in range(200000)]); print(len(found), found[0], found[1])'
echo $reward >/logs/verifier/reward.txt
