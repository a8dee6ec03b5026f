"""A step's training sequences, as rows for the model and as flat tensors for the loss."""

import hashlib
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from sandgym.trainer.algorithms.base import TokenData, TrainingSequence
from sandgym.trainer.forward.packing import Sample


class Batch:
    """Numbers the trained tokens of all sequences from 0. `tokens` has an entry for each, in that order."""

    def __init__(self, sequences: Sequence[TrainingSequence], device: torch.device) -> None:
        self._device = device
        self._samples_by_sequence: list[list[Sample]] = []
        self._samples_by_group: defaultdict[int, list[Sample]] = defaultdict(list)
        sequence_of_token: list[int] = []
        sampler_logprobs: list[float] = []
        teacher_logprobs: list[float] = []
        advantages: list[float] = []
        versions: list[int] = []
        replies: list[int] = []
        for number, sequence in enumerate(sequences):
            samples = []
            for row in sequence.trajectory.rows():
                samples.append(Sample(row, offset=len(sequence_of_token)))
                sequence_of_token += [number] * len(row.positions)
                sampler_logprobs += row.logprobs
                teacher_logprobs += row.teacher_logprobs
                advantages += (sequence.reply_advantages.get(reply, sequence.advantage) for reply in row.replies)
                versions += row.versions
                replies += row.replies
            if samples:
                self._samples_by_sequence.append(samples)
                self._samples_by_group[sequence.group] += samples

        def column(values: Sequence[float], dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.tensor(values, dtype=dtype, device=device)

        self.samples = [sample for samples in self._samples_by_sequence for sample in samples]
        self.tokens = TokenData(
            sequence=column(sequence_of_token, torch.int64),
            group=column([sequences[number].group for number in sequence_of_token], torch.int64),
            rewards=column([float(sequences[number].reward) for number in sequence_of_token]),
            advantages=column(advantages),
            sampler_logprobs=column(sampler_logprobs),
            versions=column(versions, torch.int64),
            replies=column(replies, torch.int64),
            old_logprobs=column([torch.nan] * len(sequence_of_token)),
            teacher_logprobs=column(teacher_logprobs) if teacher_logprobs else None,
        )

    def mini_batches(self, count: int, rng: random.Random, *, whole_groups: bool) -> Iterator[list[Sample]]:
        """Split the batch at random into up to `count` mini-batches of whole sequences, or of `whole_groups`."""
        parts = list(self._samples_by_group.values() if whole_groups else self._samples_by_sequence)
        if count > 1:
            rng.shuffle(parts)
        for start in range(min(count, len(parts))):
            yield [sample for samples in parts[start::count] for sample in samples]

    def digest(self, samples: Sequence[Sample]) -> str:
        """Hash the tokens of `samples` and their rewards, to tell whether two runs trained on the same."""
        rewards = self.tokens.rewards[self.token_index(samples)].tolist()
        rows = [(sample.row.ids, sample.row.positions) for sample in samples]
        return hashlib.sha256(repr((rows, rewards)).encode()).hexdigest()

    def token_index(self, samples: Sequence[Sample]) -> Tensor:
        """[tokens] indices in the batch of the trained tokens of `samples`."""
        ranges = [torch.arange(sample.offset, sample.offset + len(sample.row.positions)) for sample in samples]
        return torch.cat(ranges).to(self._device)
