"""Builds the viewer's page as one HTML file, with its scripts and styles inline."""

import base64
import hashlib
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from sandgym.runs.analysis.filters import FILTERS
from sandgym.runs.viewer.task_trends import TRENDS
from sandgym.runs.viewer.viewed_run import PAGE_SIZE

STATIC = Path(__file__).with_name("static")
SCRIPTS = (
    "uplot/uPlot.iife.min.js", "dom.js", "format.js", "address.js", "data.js", "redraw.js", "chart.js", "curves.js",
    "diagnosis.js", "tasks.js", "episodes.js", "aborts.js", "compare.js", "transcript.js", "tokens.js", "episode.js",
    "group.js", "app.js",
)  # fmt: skip
STYLES = "uplot/uPlot.min.css", "style.css"


def render_page(report: dict[str, Any] | None = None) -> str:
    """Return the page's HTML. With a `report`, the page shows that data instead of asking a server."""
    script = f"/*! uPlot:\n{_read_static(['uplot/LICENSE'])}*/\n{_read_static(SCRIPTS)}"
    style = _read_static(STYLES)
    # Only our own script may run, even if some text were ever taken for markup.
    policy = (
        "default-src 'none'; connect-src 'self'; img-src data:; "
        f"script-src {_csp_hash(script)}; style-src {_csp_hash(style)}"
    )
    settings = {
        "filters": [asdict(item) for item in FILTERS],
        "trends": TRENDS,
        "pageSize": PAGE_SIZE,
        "report": report,
    }
    settings_json = dump_json(settings).replace("<", "\\u003c")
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
<main tabindex="-1"></main>
<script type="application/json" id="settings">{settings_json}</script>
<script>{script}</script>
</body>
</html>
"""


def dump_json(value: Any) -> str:
    """Serialise for the page, with null for each NaN or infinity, which a browser would refuse."""
    return to_json(value, inf_nan_mode="null").decode()


def _read_static(names: Iterable[str]) -> str:
    return "\n".join((STATIC / name).read_text("utf-8") for name in names)


def _csp_hash(text: str) -> str:
    """Return the Content-Security-Policy source that allows exactly this inline script or style."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
