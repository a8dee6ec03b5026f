"""Packing rows into forward passes. Rows share the tokens that they have in common, and never their loss terms."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from sandgym.records import Row


@dataclass(frozen=True)
class Sample:
    """A row, whose trained tokens are those of the batch from `first` on."""

    row: Row
    first: int


class Term(NamedTuple):
    """Trained token number `number` of the batch. The logits at index `at` of its pack predict it."""

    at: int
    token: int
    number: int


@dataclass
class Pack:
    """A prefix tree laid out depth first: the tokens that follow from token i are those from i + 1 up to `ends[i]`."""

    ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    terms: list[Term] = field(default_factory=list)

    @property
    def is_one_row(self) -> bool:
        return self.positions[-1] == len(self.ids) - 1


def pack(samples: Iterable[Sample], budget: int, *, tree: bool) -> Iterator[Pack]:
    """Packs of at most `budget` tokens, or of one longer row. Without `tree`, rows share a pack only end to end."""
    pieces = [piece for sample in samples for piece in _pieces(sample, budget)]
    current, path = Pack(), list[int]()
    # Sorted, a row shares the most with the one before it, and the layout comes out depth first.
    for sample in sorted(pieces, key=lambda piece: piece.row.ids):
        row = sample.row
        inputs = row.ids[:-1]  # the last token predicts nothing
        shared = 0
        while shared < min(len(path), len(inputs)) and current.ids[path[shared]] == inputs[shared]:
            shared += 1
        grows = len(inputs) - shared
        size = len(current.ids) + grows
        fits = size <= budget or (not grows and len(current.terms) + len(row.positions) <= budget)
        if current.ids and (not fits or (grows and shared < len(path) and not tree)):
            yield _closed(current, path)
            current, path, shared = Pack(), [], 0
        if shared < len(inputs):
            for index in path[shared:]:
                current.ends[index] = len(current.ids)
            path[shared:] = range(len(current.ids), len(current.ids) + len(inputs) - shared)
            current.ids += inputs[shared:]
            current.positions += range(shared, len(inputs))
            current.ends += [0] * (len(inputs) - shared)
        for number, position in enumerate(row.positions, sample.first):
            current.terms.append(Term(path[position - 1], row.ids[position], number))
    if current.ids:
        yield _closed(current, path)


def _pieces(sample: Sample, budget: int) -> Iterator[Sample]:
    """Logits take the most memory, so a row with more trained tokens than `budget` takes several passes."""
    row = sample.row
    for start in range(0, len(row.positions), budget):
        part = slice(start, start + budget)
        ids = row.ids[: row.positions[part][-1] + 1]
        yield Sample(Row(ids, row.positions[part], row.logprobs[part], row.versions[part]), sample.first + start)


def _closed(current: Pack, path: list[int]) -> Pack:
    for index in path:
        current.ends[index] = len(current.ids)
    return current
