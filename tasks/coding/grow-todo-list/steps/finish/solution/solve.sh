#!/bin/bash
cat >>todo.py <<'END'
elif command == "done":
    items[int(arguments[0]) - 1]["done"] = True
    path.write_text(json.dumps(items))
END
