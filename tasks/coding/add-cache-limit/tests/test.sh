#!/bin/bash
reward=1
# Usage: expect OUTPUT COMMAND...
expect() {
    local found
    found=$(timeout 10 "${@:2}" 2>&1)
    [ "$found" = "$1" ] || { reward=0; printf '%s\nexpected: %s\nfound: %s\n' "${*:2}" "$1" "$found"; }
}

expect "2 1 None 3" python3 -c '
from cache import Cache
c = Cache(limit=2); c.put("a", 1); c.put("b", 2); c.get("a"); c.put("c", 3)
print(len(c), c.get("a"), c.get("b"), c.get("c"))'
expect "9 gone 500" python3 -c '
from cache import Cache
c = Cache(limit=2); c.put("a", 1); c.put("b", 2); c.put("a", 9); c.get("x"); c.put("c", 3)
free = Cache(); [free.put(n, n) for n in range(500)]
print(c.get("a"), c.get("b", "gone"), len(free))'
echo $reward >/logs/verifier/reward.txt
