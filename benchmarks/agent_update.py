"""Times the update on a group of multi-turn episodes against TRL's. The episodes are made up, so nothing samples."""

import random
import time
from collections.abc import Iterator
from functools import partial

from measure import MODEL, TRAINING_ALLOCATOR, Comparison, Metrics, measure_medians, pick_cpu_dtype, run_in_subprocess

from sandgym.records import Episode, Group, Row, Segment, Trajectory
from sandgym.trainer.config import LearnerConfig, TrainConfig
from sandgym.trainer.forward.packing import Sample, pack

GROUP_SIZE = 8
PROMPT_TOKENS = 600
# Six replies of 111 tokens, with five observations between them: 2,000 tokens with the prompt, a third of them sampled.
PIECE_TOKENS = 111, 147, 111, 147, 111, 147, 111, 147, 111, 146, 111

Pieces = list[list[int]]
"""An episode's token ids: the prompt, and then replies and observations in turn."""


def make_batch(prompt_tokens: int, piece_tokens: tuple[int, ...]) -> list[Pieces]:
    """Make a group of episodes that share a prompt."""
    rng = random.Random(0)
    vocabulary = range(100, 40_000)
    prompt = rng.choices(vocabulary, k=prompt_tokens)
    return [[prompt, *(rng.choices(vocabulary, k=count) for count in piece_tokens)] for _ in range(GROUP_SIZE)]


def make_episode(pieces: Pieces, reward: float) -> Episode:
    segments = []
    for index, ids in enumerate(pieces):
        # No token is less likely than this, so that every importance weight is the same.
        sampled = ((-100.0,) * len(ids), (0,) * len(ids)) if index % 2 else ()
        segments.append(Segment(index - 1 if index else None, tuple(ids), "", *sampled))
    names = dict.fromkeys(["id", "task", "kind", "group", "split", "reason"], "")
    return Episode(**names, draw=0, step=0, outcome="ok", reward=reward, trajectory=Trajectory(tuple(segments)))


def time_sandgym(name: str, dtype: str, batches: list[list[Pieces]]) -> Metrics:
    """Update on each batch, and return the last one's time."""
    import torch

    from sandgym.policy.models import load_model
    from sandgym.trainer.local_learner import LocalLearner
    from sandgym.trainer.weights.model import PolicyModel

    config = TrainConfig(learner=LearnerConfig(gradient_checkpointing=True))  # which is TRL's default
    learner = LocalLearner(PolicyModel(load_model(name, getattr(torch, dtype), torch.device("cpu"))), config, 1.0)
    for batch in batches:
        group = Group(tuple(make_episode(pieces, reward=number % 2) for number, pieces in enumerate(batch)))
        start = time.monotonic()
        metrics = learner.update([group], config.make_algorithm(), 0, 1e-6, check_gap=lambda gaps: 0.0)
        assert metrics["grad_norm"] > 0
    return {"seconds": time.monotonic() - start, "tokens": metrics["trained_tokens"]}


def count_tokens_over_plain_rows() -> Comparison:
    """Count what packing computes for one row of 15,000 tokens, 12,000 of them sampled."""
    row = Row(tuple(range(15_000)), tuple(range(3000, 15_000)), (), ())
    packs = pack([Sample(row, 0)], LearnerConfig().micro_batch_tokens, tree=True)
    computed = sum(len(packed.ids) for packed in packs)
    return Comparison("tokens_over_plain_rows", computed / len(row.ids), f"{computed} for {len(row.ids)}")


def run_benchmark() -> Iterator[Comparison]:
    """Yield TRL's time and peak memory over sandgym's."""
    yield count_tokens_over_plain_rows()
    batches = [make_batch(4, (4,)), make_batch(PROMPT_TOKENS, PIECE_TOKENS)]  # the first makes AdamW's state
    workload = MODEL, pick_cpu_dtype(), batches
    trl, ours = measure_medians(
        partial(run_in_subprocess, "peers.trl_update:time_updates", *workload, peer="trl", env=TRAINING_ALLOCATOR),
        partial(run_in_subprocess, "agent_update:time_sandgym", *workload, env=TRAINING_ALLOCATOR),
        repeats=1,  # each takes minutes
    )
    assert ours["tokens"] == trl["tokens"], (ours, trl)
    detail = f"TRL {trl['seconds']:.0f} s, ours {ours['seconds']:.0f} s, in {pick_cpu_dtype()}"
    yield Comparison("agent_update_vs_trl", trl["seconds"] / ours["seconds"], detail)
    yield Comparison("agent_memory_vs_trl", trl["mb"] / ours["mb"], f"TRL {trl['mb']:.0f} MB, ours {ours['mb']:.0f} MB")
