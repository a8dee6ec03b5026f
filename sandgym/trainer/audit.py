"""The gradient audit: a step's gradient as files, with which two runs can be shown to compute the same update.

It is taken after the sum over ranks, with any loss scale removed, and before clipping. Weights would not do: Adam's
first step is nearly the gradient's sign, and rounding flips signs near 0.
"""

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from sandgym.errors import ConfigError, RunError

if TYPE_CHECKING:
    from torch import Tensor

FORMAT_VERSION = 1


@dataclass(frozen=True)
class AuditDifference:
    """How far one gradient is from another: the norm of the difference, over the first one's norm."""

    relative: float
    by_tensor: dict[str, float]
    norms: tuple[float, float]
    has_same_tokens: bool
    """Whether they are of the same tokens and rewards. If not, they are not expected to agree."""


def write_audit(path: Path, gradients: Mapping[str, "Tensor"], max_grad_norm: float, batch_digest: str) -> None:
    """Write `gradients` to `path`, which ends in .safetensors, and then their index to the .json beside it."""
    arrays = {name: gradient.float().contiguous().numpy() for name, gradient in gradients.items()}
    norm = math.hypot(*map(_compute_norm, arrays.values()))
    index = {
        "format_version": FORMAT_VERSION,
        "batch_sha256": batch_digest,
        "norm": norm,
        "clip_factor": min(1.0, max_grad_norm / (norm + 1e-6)),
        "tensors": {name: {"shape": array.shape, "sha256": _hash(array)} for name, array in arrays.items()},
    }
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(exist_ok=True)
        save_file(arrays, partial)
        partial.replace(path)
        partial.write_text(json.dumps(index, indent=1) + "\n")
        partial.replace(path.with_suffix(".json"))
    except (OSError, SafetensorError) as error:
        partial.unlink(missing_ok=True)
        raise RunError(f"cannot write {path}: {error}") from error


def compare_audits(first: Path, second: Path) -> AuditDifference:
    """Compare two audits, a tensor at a time. Raises ConfigError if one is damaged, or they are of other parameters."""
    indexes = [_read_index(path) for path in (first, second)]
    shapes = [{(name, tuple(entry["shape"])) for name, entry in index["tensors"].items()} for index in indexes]
    if unshared := sorted(shapes[0] ^ shapes[1]):
        raise ConfigError(f"the audits are of different parameters: only one has {unshared[0][0]} {unshared[0][1]}")
    differences = {}
    by_tensor = {}
    for name in indexes[0]["tensors"]:
        one, other = (_read_tensor(path, index, name) for path, index in zip((first, second), indexes, strict=True))
        differences[name] = _compute_norm(one - other)
        by_tensor[name] = _divide(differences[name], _compute_norm(one))
    return AuditDifference(
        relative=_divide(math.hypot(*differences.values()), indexes[0]["norm"]),
        by_tensor=by_tensor,
        norms=(indexes[0]["norm"], indexes[1]["norm"]),
        has_same_tokens=indexes[0]["batch_sha256"] == indexes[1]["batch_sha256"],
    )


def _read_index(path: Path) -> dict[str, Any]:
    try:
        index: dict[str, Any] = json.loads(path.with_suffix(".json").read_bytes())
        if index["format_version"] != FORMAT_VERSION or not index["tensors"]:
            raise ValueError(f"its format_version is not {FORMAT_VERSION}, or it has no tensor")
    except (OSError, LookupError, TypeError, ValueError) as error:
        raise ConfigError(f"{path} is no gradient audit, as RUN/gradients/step-000001.json is: {error}") from None
    return index


def _read_tensor(path: Path, index: Mapping[str, Any], name: str) -> np.ndarray:
    path = path.with_suffix(".safetensors")
    try:
        with safe_open(path, "numpy") as file:
            array: np.ndarray = file.get_tensor(name)
    except (OSError, SafetensorError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from None
    if _hash(array) != index["tensors"][name]["sha256"]:
        raise ConfigError(f"{path}: {name} has changed since it was written, as its SHA-256 digest shows")
    return array


def _hash(array: np.ndarray) -> str:
    return hashlib.sha256(array.data).hexdigest()


def _compute_norm(array: np.ndarray) -> float:
    return math.sqrt(np.square(array, dtype=np.float64).sum())


def _divide(difference: float, norm: float) -> float:
    return difference / norm if norm else (math.inf if difference else 0.0)
