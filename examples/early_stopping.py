"""Stop training once held-out success has stopped rising.

sandgym train demo callbacks=examples.early_stopping:stop_on_plateau keep_best=eval_success
"""

from collections.abc import Mapping
from typing import Any

import sandgym


def stop_on_plateau(metrics: Mapping[str, Any], run: sandgym.TrainingRun, patience: int = 2) -> None:
    """Stop when the last `patience` evaluations have all failed to beat the best one before them."""
    if "eval_success" not in metrics:
        return
    # The run folder has every line so far, so this also holds across a resume.
    scores = [line["eval_success"] for line in run.folder.metrics() if "eval_success" in line]
    best_index = scores.index(max(scores))
    if len(scores) - 1 - best_index >= patience:
        raise sandgym.StopTraining(f"nothing beat {max(scores):.0%} in {patience} evaluations")
