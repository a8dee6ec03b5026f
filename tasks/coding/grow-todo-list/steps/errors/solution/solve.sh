#!/bin/bash
sed -i '/command == "done"/a\    if not arguments or arguments[0] not in map(str, range(1, len(items) + 1)):\n        sys.exit("no such item")' todo.py
