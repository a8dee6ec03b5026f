#!/bin/bash
reward=1
# Usage: expect OUTPUT COMMAND...
expect() {
    local found
    found=$(timeout 10 "${@:2}" 2>&1)
    [ "$found" = "$1" ] || { reward=0; printf '%s\nexpected: %s\nfound: %s\n' "${*:2}" "$1" "$found"; }
}

printf '\xef\xbb\xbfcustomer,cents\r\n"Z, ""the"" shop",5\r\n\r\nMill,100\r\nMill,101\r\n' >/tmp/excel.csv
expect $'Mill: 2.01\nZ, "the" shop: 0.05' python3 report.py /tmp/excel.csv
echo $reward >/logs/verifier/reward.txt
