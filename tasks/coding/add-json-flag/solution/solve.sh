#!/bin/bash
sed -i -e '1a import json' -e '/^for word/,$d' \
    -e '/^arguments/i parser.add_argument("--top", type=int)\nparser.add_argument("--json", action="store_true")' wordcount.py
cat >>wordcount.py <<'END'
ranked = ranked[: arguments.top]
print(json.dumps(dict(ranked)) if arguments.json else "\n".join(f"{count} {word}" for word, count in ranked))
END
