#!/bin/bash
reward=1
# Usage: expect OUTPUT COMMAND...
expect() {
    local found
    found=$(timeout 10 "${@:2}" 2>&1)
    [ "$found" = "$1" ] || { reward=0; printf '%s\nexpected: %s\nfound: %s\n' "${*:2}" "$1" "$found"; }
}

expect "2250 2500 ['pot'] 1300" python3 -c '
from shop.cart import Cart
a = Cart(); a.add("pot"); a.discount("pot", 10)
b = Cart(); b.add("pot")
print(a.total(), b.total(), b.items, Cart(["tea", "cup"]).total())'
echo $reward >/logs/verifier/reward.txt
