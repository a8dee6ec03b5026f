#!/bin/bash
sed -i -e '1i import csv' -e 's/open(sys.argv\[1\])/open(sys.argv[1], newline="", encoding="utf-8-sig")/' \
    -e '/columns/d' -e 's/for line in file/for row in csv.DictReader(file)/' report.py
