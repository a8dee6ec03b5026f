#!/bin/bash
reward=1
# Usage: expect OUTPUT COMMAND...
expect() {
    local found
    found=$(timeout 10 "${@:2}" 2>&1)
    [ "$found" = "$1" ] || { reward=0; printf '%s\nexpected: %s\nfound: %s\n' "${*:2}" "$1" "$found"; }
}

work=$(mktemp -d)
mkdir -p "$work/my notes/old one"
echo a >"$work/my notes/a b.txt"
echo b >"$work/my notes/old one/c\\d.txt"
echo c >"$work/my notes/skip.log"
expect 2 bash backup.sh "$work/my notes" "$work/the copy"
expect "Only in $work/my notes: skip.log" diff -r "$work/my notes" "$work/the copy"
echo $reward >/logs/verifier/reward.txt
