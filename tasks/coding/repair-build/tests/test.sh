#!/bin/bash
reward=1
# Usage: expect OUTPUT COMMAND...
expect() {
    local found
    found=$(timeout 10 "${@:2}" 2>&1)
    [ "$found" = "$1" ] || { reward=0; printf '%s\nexpected: %s\nfound: %s\n' "${*:2}" "$1" "$found"; }
}

copy=$(mktemp -d)
cp -r . "$copy" && cd "$copy" && rm -rf dist && echo 7.0.3 >VERSION
timeout 30 bash build.sh
mv dist/greeter.pyz /tmp/built.pyz && cd / && rm -rf "$copy"
expect "Hello, Moon! (greeter 7.0.3)" python3 /tmp/built.pyz Moon
echo $reward >/logs/verifier/reward.txt
