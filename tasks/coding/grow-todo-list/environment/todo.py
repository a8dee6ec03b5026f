"""Usage: python3 todo.py COMMAND [ARGUMENT]   The list is kept in the file that $TODO_FILE names."""

import json
import os
import sys
from pathlib import Path

path = Path(os.environ.get("TODO_FILE", "todo.json"))
items = json.loads(path.read_text()) if path.exists() else []
command, *arguments = sys.argv[1:]

if command == "list":
    for number, item in enumerate(items, 1):
        print(f"{number}. [{'x' if item['done'] else ' '}] {item['text']}")
