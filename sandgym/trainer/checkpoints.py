"""Saving a model so that `from_pretrained` loads it."""

import json
from pathlib import Path
from typing import Any

from sandgym.policy.models import Model

FORMAT_VERSION = 1


def save_checkpoint(folder: Path, model: Model, tokenizer: Any, step: int) -> None:
    """The folder appears whole or not at all."""
    partial = folder.with_name(f".{folder.name}.partial")
    model.save_pretrained(partial)
    tokenizer.save_pretrained(partial)
    (partial / "sandgym.json").write_text(json.dumps({"format_version": FORMAT_VERSION, "step": step}) + "\n")
    partial.rename(folder)
