#!/bin/bash
reward=1
# Usage: expect OUTPUT COMMAND...
expect() {
    local found
    found=$(timeout 10 "${@:2}" 2>&1)
    [ "$found" = "$1" ] || { reward=0; printf '%s\nexpected: %s\nfound: %s\n' "${*:2}" "$1" "$found"; }
}

get='import sys, urllib.request as r; print(r.urlopen("http://127.0.0.1:8421" + sys.argv[1]).read().decode().strip())'
expect ok python3 -c "$get" /health
expect 33 python3 -c "$get" '/sum?a=40&b=-7'
echo $reward >/logs/verifier/reward.txt
