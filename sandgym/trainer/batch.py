"""A step's episodes, laid out as flat tensors with an entry for each trained token."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sandgym.records import Trajectory
from sandgym.trainer.packing import Sample


@dataclass(frozen=True)
class Batch:
    """`samples` has a list of rows for each episode, in the order that they were sampled."""

    samples: list[list[Sample]]
    episode: Tensor
    sampler_logprobs: Tensor
    versions: Tensor

    @staticmethod
    def of(trajectories: Sequence[Trajectory], device: torch.device) -> "Batch":
        samples: list[list[Sample]] = []
        numbers, logprobs, versions = list[int](), list[float](), list[int]()
        for number, trajectory in enumerate(trajectories):
            samples.append([])
            for row in trajectory.rows():
                samples[-1].append(Sample(row, first=len(numbers)))
                numbers += [number] * len(row.positions)
                logprobs += row.logprobs
                versions += row.versions
        return Batch(samples, *(torch.tensor(column, device=device) for column in (numbers, logprobs, versions)))

    def mini_batches(self, count: int, rng: random.Random) -> Iterator[list[Sample]]:
        """Whole episodes, dealt out at random."""
        dealt = [rows for rows in self.samples if rows]
        if count > 1:
            rng.shuffle(dealt)
        for first in range(min(count, len(dealt))):
            yield [sample for rows in dealt[first::count] for sample in rows]

    def index(self, samples: Sequence[Sample]) -> Tensor:
        spans = [torch.arange(sample.first, sample.first + len(sample.row.positions)) for sample in samples]
        return torch.cat(spans).to(self.episode.device)
