"""Comparing sequences, of tokens or of characters."""

from collections.abc import Sequence


def count_common_prefix(first: Sequence[object], second: Sequence[object]) -> int:
    """Count the items that two sequences have in common at their start."""
    differences = (index for index, (left, right) in enumerate(zip(first, second, strict=False)) if left != right)
    return next(differences, min(len(first), len(second)))
