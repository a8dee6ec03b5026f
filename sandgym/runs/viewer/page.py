"""The viewer's page, as one file that loads nothing."""

import base64
import hashlib
import json
from pathlib import Path
from typing import Any

STATIC = Path(__file__).with_name("static")
SCRIPTS = "uplot/uPlot.iife.min.js", "base.js", "curves.js", "tables.js", "episode.js", "app.js"
STYLES = "uplot/uPlot.min.css", "style.css"


def page(report: dict[str, Any] | None = None) -> str:
    """With a `report`, it shows that in place of asking a server."""
    script, style = ("\n".join((STATIC / name).read_text("utf-8") for name in names) for names in (SCRIPTS, STYLES))
    script = f"/*! uPlot:\n{(STATIC / 'uplot/LICENSE').read_text('utf-8')}*/\n{script}"
    # Only our own script may run, even if some text were ever taken for markup.
    policy = (
        f"default-src 'none'; connect-src 'self'; img-src data:; script-src {_hash(script)}; style-src {_hash(style)}"
    )
    data = json.dumps(report).replace("<", "\\u003c")
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>sandgym</title>
<link rel="icon" href="data:,">
<style>{style}</style>
<body>
<header></header>
<main></main>
<script type="application/json" id="report">{data}</script>
<script>{script}</script>
</body>
</html>
"""


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
