"""Deriving seeds, and seeded orders, from a run's seed."""

import hashlib
import random


def derive_seed(*parts: object) -> int:
    """Hash `parts` into a seed. Adding offsets would not do: engines give neighbouring seeds overlapping streams."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7])


def shuffle_in_blocks(number: int, size: int, *seed_parts: object) -> int:
    """Map `number` to an index below `size`, so that each block of `size` numbers has them all, shuffled."""
    block, position = divmod(number, size)
    order = random.Random(derive_seed(*seed_parts, block)).sample(range(size), size)
    return order[position]
