#!/bin/bash
reward=1
# Usage: expect OUTPUT COMMAND...
expect() {
    local found
    found=$(timeout 10 "${@:2}" 2>&1)
    [ "$found" = "$1" ] || { reward=0; printf '%s\nexpected: %s\nfound: %s\n' "${*:2}" "$1" "$found"; }
}

echo "the Owl, the cat; an owl and THE dog" >/tmp/text
expect $'3 the\n2 owl\n1 an\n1 and\n1 cat\n1 dog' python3 wordcount.py /tmp/text
expect $'3 the\n2 owl\n1 an' python3 wordcount.py --top 3 /tmp/text
expect '{"the":3,"owl":2}' bash -c 'python3 wordcount.py /tmp/text --json --top 2 | tr -d " \n"'
echo $reward >/logs/verifier/reward.txt
