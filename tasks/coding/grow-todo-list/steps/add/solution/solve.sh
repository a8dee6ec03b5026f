#!/bin/bash
cat >>todo.py <<'END'
elif command == "add":
    path.write_text(json.dumps([*items, {"text": arguments[0], "done": False}]))
END
