"""Dividing a decode step's tokens into blocks, each of which attends only to the cache slots on its tokens' paths.

One mask over all tokens and slots costs their product, though unrelated episodes see nothing of each other. A block
for each token would read a group's prompt many times. So tokens share a block while that is the cheaper.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from sandgym.policy.attention.kernels import QUERY_BLOCK_SIZE

# Costs, in units of one query's attention to one key.
KEY_COST = 4  # of reading it from the cache
BLOCK_COST = {"cpu": 1_500, "cuda": 10**9}  # of starting its kernels. A GPU is best kept to few, large blocks


def split_into_blocks(paths: Sequence[np.ndarray], capacity: int, device_type: str) -> Iterator[slice]:
    """Split `paths` of slots under `capacity` into runs. Those that share a prefix should be neighbours."""
    last_reader = np.full(capacity, -1)  # by slot, the last path that has it
    start = 0
    block_keys = 0
    for index, path in enumerate(paths):
        queries = index - start
        new_keys = int((last_reader[path] < start).sum())
        cost_to_join = new_keys * (KEY_COST + queries) + block_keys + new_keys
        cost_alone = BLOCK_COST[device_type] + len(path) * (KEY_COST + 1)
        if queries == QUERY_BLOCK_SIZE or cost_to_join > cost_alone:
            yield slice(start, index)
            start = index
            block_keys = len(path)
        else:
            block_keys += new_keys
        last_reader[path] = index
    yield slice(start, len(paths))
