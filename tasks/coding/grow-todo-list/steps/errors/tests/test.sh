#!/bin/bash
reward=1
# Usage: expect OUTPUT COMMAND...
expect() {
    local found
    found=$(timeout 10 "${@:2}" 2>&1)
    [ "$found" = "$1" ] || { reward=0; printf '%s\nexpected: %s\nfound: %s\n' "${*:2}" "$1" "$found"; }
}

export TODO_FILE=$(mktemp -u)
expect "" python3 todo.py add "buy tea"
expect "" python3 todo.py add rest
for wrong in 0 3 -1 tea; do
    expect $'no such item\n1' bash -c "python3 todo.py done $wrong 2>&1 >/dev/null; echo \$?"
done
expect "" python3 todo.py done 1
expect $'1. [x] buy tea\n2. [ ] rest' python3 todo.py list
echo $reward >/logs/verifier/reward.txt
