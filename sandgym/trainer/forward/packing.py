"""Packing rows into micro-batches. Rows share the prefixes that they have in common, and never their loss terms.

The rows `P Q a b` and `P Q c d`, whose prompt is `P Q`, make one pack. A row's last token predicts nothing, and so
is left out:

    index       0  1  2  3
    ids         P  Q  a  c
    positions   0  1  2  2
    ends        4  4  3  4

Token i is visible to the tokens from i up to `ends[i]`, so `c` sees `P Q` and not `a`. There are four loss tokens:
the logits at index 1 predict both `a` and `c`, those at 2 predict `b`, and those at 3 predict `d`.

Rows that are too long for one pack still share their prefix. It becomes a pack of its own, and the packs after it
`start` where it ends, and attend to its keys and values:

    [P Q]  is_prefix        [a]  start=2        [c]  start=2
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from sandgym.records import Row
from sandgym.utils.sequences import count_common_prefix

MIN_PREFIX_TOKENS = 32  # a shorter prefix is cheaper to compute again than to give a pass of its own


@dataclass(frozen=True)
class Sample:
    """A row in a batch. Its trained tokens are the batch's from `offset` on."""

    row: Row
    offset: int

    @property
    def inputs(self) -> tuple[int, ...]:
        """The tokens that the model must see to predict the trained ones."""
        return self.row.ids[: self.row.positions[-1]]


class LossToken(NamedTuple):
    """One trained token: the index in its pack whose logits predict it, its id, and its index in the batch."""

    pack_index: int
    token_id: int
    batch_index: int


@dataclass
class Pack:
    """The input of one forward pass: a prefix tree of tokens, laid out depth first."""

    start: int = 0
    """How many tokens come before all of this pack's, in the prefix packs before it."""
    is_prefix: bool = False
    """Whether later packs attend to this one."""
    ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    loss_tokens: list[LossToken] = field(default_factory=list)

    @property
    def is_one_row(self) -> bool:
        """Whether the pack is a row from its start, with no branch, and so needs only a causal mask."""
        return self.positions[-1] == len(self.ids) - 1 and self.start == 0


def pack(samples: Iterable[Sample], budget: int, *, tree: bool, prefix_packs: bool = True) -> Iterator[Pack]:
    """Make packs of at most `budget` tokens, or of one longer piece of a row. No row's token is computed twice.

    Without `tree`, rows share a pack only if one is a prefix of the other. Without `prefix_packs`, each pack
    stands alone, and has its own copy of a prefix that others share.
    """
    rows = _SortedRows(samples)
    if not tree:
        yield from (rows.build(span, start=0) for span in rows.split_into_chains())
        return
    pending = [(range(len(rows.samples)), 0)] if rows.samples else []
    while pending:
        span, start = pending.pop()
        size = rows.count_tokens(span, start)
        is_chain = size == len(rows.inputs[span[-1]]) - start
        if size <= budget or is_chain:
            if size:
                yield rows.build(span, start)
            continue
        common = min(rows.shared[index] for index in span[1:])
        if prefix_packs and common - start >= MIN_PREFIX_TOKENS:
            yield rows.build(span, start, stop=common)
            start = common
        pending += [(part, start) for part in reversed(rows.split_at(span, common, start, budget))]


class _SortedRows:
    """Rows in sorted order, in which each shares the most with the one before it, and a subtree is a range."""

    def __init__(self, samples: Iterable[Sample]) -> None:
        self.samples = sorted(samples, key=lambda sample: sample.inputs)
        self.inputs = [sample.inputs for sample in self.samples]
        self.shared = [0, *(count_common_prefix(*pair) for pair in pairwise(self.inputs))]  # with the row before

    def count_tokens(self, span: range, start: int) -> int:
        """Count the distinct tokens of the rows in `span`, from position `start` on."""
        first = len(self.inputs[span[0]]) - start
        return first + sum(len(self.inputs[index]) - self.shared[index] for index in span[1:])

    def split_into_chains(self) -> list[range]:
        """Split the rows into runs in which each is a prefix of the next."""
        count = len(self.samples)
        firsts = [index for index in range(count) if index == 0 or self.shared[index] < len(self.inputs[index - 1])]
        return [range(*bounds) for bounds in pairwise([*firsts, count])]

    def split_at(self, span: range, common: int, start: int, budget: int) -> list[range]:
        """Split `span` where its rows part, after `common` tokens, and join neighbours while they fit `budget`."""
        firsts = [span[0], *(index for index in span[1:] if self.shared[index] == common)]
        parts: list[range] = []
        for first, stop in pairwise([*firsts, span.stop]):
            if parts and self.count_tokens(range(parts[-1].start, stop), start) <= budget:
                first = parts.pop().start
            parts.append(range(first, stop))
        return parts

    def build(self, span: range, start: int, stop: int | None = None) -> Pack:
        """Lay out the rows in `span` from position `start` on. With `stop`, make the prefix pack that ends there."""
        packed = Pack(start, is_prefix=stop is not None)
        path: list[int] = []  # the pack's indices from its root to the newest leaf

        def close_path(depth: int) -> None:
            for index in path[depth:]:
                packed.ends[index] = len(packed.ids)
            del path[depth:]

        for index in span:
            inputs = self.inputs[index][:stop]
            shared = start if index == span[0] else min(self.shared[index], len(inputs))
            new_ids = inputs[shared:]
            close_path(shared - start)
            path += range(len(packed.ids), len(packed.ids) + len(new_ids))
            packed.ids += new_ids
            packed.positions += range(shared, len(inputs))
            packed.ends += [0] * len(new_ids)

            sample = self.samples[index]
            positions = sample.row.positions
            for number in range(bisect_right(positions, start), bisect_right(positions, len(inputs))):
                position = positions[number]
                token = LossToken(path[position - 1 - start], sample.row.ids[position], sample.offset + number)
                packed.loss_tokens.append(token)
        close_path(0)
        return packed
