"""Two ranks on gloo against one process."""

import os
import signal
import statistics
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
import torch
from batches import TEMPERATURE, make_episode
from helpers import cli_in_process
from safetensors.torch import load_file
from tiny import tiny_model

from sandgym import RunError
from sandgym.policy.models import load_model
from sandgym.records import Group, Row
from sandgym.trainer.audit import compare_audits
from sandgym.trainer.config import TrainConfig
from sandgym.trainer.forward.packing import Sample
from sandgym.trainer.local_learner import LocalLearner
from sandgym.trainer.sharding.learner import ShardedLearner
from sandgym.trainer.sharding.model import ShardedPolicyModel
from sandgym.trainer.sharding.passes import deal_packs
from sandgym.trainer.sharding.processes import start_local_ranks
from sandgym.trainer.sharding.rank import LearnerSpec
from sandgym.trainer.weights.model import PolicyModel

CPU = torch.device("cpu")
ALL_PARTS = "policy", "optimizer", "random"
CASES = {
    "grpo": ("llama", {"loss": {"kl": 0.1, "entropy": 0.01}}),
    "gspo": ("qwen3", {"loss": {"policy": "gspo"}, "learner": {"mini_batches": 2, "gradient_checkpointing": True}}),
    "ppo": ("llama", {"algorithm": "ppo"}),
    "dpo": ("llama", {"algorithm": "dpo"}),
    "lora": ("llama", {"learner": {"lora": {"rank": 3}}, "loss": {"kl": 0.1}}),
    "capped logits": ("gemma2", {"algorithm": "sft"}),
    "experts": ("gpt_oss", {}),
    "no tree attention": ("lfm2", {}),
}


def test_packs_are_balanced_by_tokens_and_all_ranks_make_equally_many_passes():
    lengths = 90, 80, 60, 50, 40, 30, 10
    samples = [Sample(Row((10 + n,) * (length + 1), (length,), (), ()), n) for n, length in enumerate(lengths)]
    by_rank = deal_packs(samples, 10, 3, tree=True)
    assert [[len(pack.ids) if pack else 0 for pack in own] for own in by_rank] == [
        [90, 30, 0],
        [80, 40, 0],
        [60, 50, 10],
    ]
    assert all(any(own) for own in deal_packs(samples, 10_000, 3, tree=True))


@contextmanager
def start(folder, **learner):
    with start_local_ranks(2, CPU) as group:
        config = TrainConfig(learner={"ranks": 2, **learner})
        spec = LearnerSpec(
            config=config, model=str(folder), dtype=torch.float32, float32_head=False, temperature=TEMPERATURE
        )
        yield ShardedLearner(group, spec), group


@pytest.fixture(scope="module")
def ranks(tiny_folder):
    with start(tiny_folder) as (learner, _):
        yield learner


def make_pair(ranks, kind="llama", dtype=torch.float32, **settings):
    """A learner in this process, and the same on the two ranks, whose processes serve many tests."""
    tiny_model(kind, tie_word_embeddings=True).save_pretrained("model")
    config = TrainConfig(**settings | {"learner": {"micro_batch_tokens": 48, **settings.get("learner", {})}})
    load = partial(load_model, os.path.abspath("model"), dtype, CPU)

    def rebuild(learner):
        weights = ShardedPolicyModel(load, config.learner.lora, 0, learner.weights.ranks)
        learner.__init__(weights, config, TEMPERATURE)

    ranks.run(rebuild)
    return LocalLearner(PolicyModel(load(), config.learner.lora), config, TEMPERATURE), config


def make_batches(kind="llama"):
    """Uneven packs after a long prompt, and then a batch that is a single pack, which leaves one rank idle."""
    model = tiny_model(kind, tie_word_embeddings=True)
    prompt = tuple(range(3, 43))
    uneven = [make_episode(model, n % 2, [prompt, (5 + n,) * (1 + 7 * n), (20,), (9, 10 + n)]) for n in range(5)]
    nested = [make_episode(model, n, [(3, 4), (5,) * (2 + n)]) for n in range(2)]
    return [Group(tuple(uneven))], [Group(tuple(nested))], [Group(tuple(uneven[:3]))]


def update(learner, config, groups, audit=None):
    return learner.update(groups, config.make_algorithm(), 0, 1e-3, lambda gaps: statistics.fmean(gaps or [0]), audit)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_two_ranks_give_one_processs_gradient(ranks, case):
    kind, settings = CASES[case]
    local, config = make_pair(ranks, kind, **settings)
    for groups in make_batches(kind):
        expected = update(local, config, groups, Path("one.safetensors"))
        found = update(ranks, config, groups, Path("two.safetensors"))
        difference = compare_audits(Path("one.json"), Path("two.json"))
        print(f"{case}: {difference.relative:.1e}")
        assert difference.relative < 1e-5 and difference.norms[0] > 0 and difference.has_same_tokens
        assert found | {"packed_tokens": 0} == pytest.approx(expected | {"packed_tokens": 0}, rel=1e-3, abs=1e-4)
        # Adam turns rounding near 0 into whole steps, so the next batch starts from the same weights again.
        ranks.write_parameters(local.read_parameters(list(local.list_parameters())))


@pytest.mark.slow
def test_each_rank_holds_about_half_of_the_weights_and_the_optimizers_state(ranks):
    def count_bytes(learner):
        moments = [value for state in learner.optimizer.state.values() for value in state.values()]
        tensors = [learner.weights.ranks.local(tensor) for tensor in (*learner.weights.module.parameters(), *moments)]
        return sum(tensor.untyped_storage().nbytes() for tensor in tensors)

    local, config = make_pair(ranks)
    for learner in (local, ranks):
        update(learner, config, make_batches()[0])
    ranks.save(Path("saved"), merge_adapter=True)
    ranks.load(Path("saved"), ALL_PARTS)
    ranks.weights.logits([[3, 4]], 1)
    shares = [held / count_bytes(local) for held in ranks.run(count_bytes)]
    print(shares)
    assert all(0.45 < share < 0.6 for share in shares)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("lora", [None, {"rank": 3}], ids=["full", "lora"])
def test_a_checkpoint_goes_from_two_ranks_to_one_and_back(ranks, lora, dtype):
    local, config = make_pair(ranks, dtype=dtype, learner={"lora": lora})
    groups = make_batches()[0]
    update(local, config, groups, Path("one.safetensors"))
    update(ranks, config, groups, Path("two.safetensors"))
    assert compare_audits(Path("one.json"), Path("two.json")).relative < (1e-5 if dtype == torch.float32 else 0.05)
    assert ranks.weights.measure_change() > 0

    ranks.save(Path("first"), merge_adapter=True)
    local.load(Path("first"), ALL_PARTS)
    local.save(Path("second"), merge_adapter=True)
    torch.testing.assert_close(ranks.weights.logits([[3, 4]], 1), local.weights.logits([[3, 4]], 1))
    torch.testing.assert_close(dict(ranks.weights.tensors()), dict(local.weights.tensors()))
    make_pair(ranks, dtype=dtype, learner={"lora": lora})
    ranks.load(Path("second"), ALL_PARTS)
    ranks.save(Path("third"), merge_adapter=True)
    assert Path("first/config.json").read_text() == Path("second/config.json").read_text()
    for name in ("model.safetensors", "state/optimizer.safetensors"):
        torch.testing.assert_close(load_file(f"third/{name}"), load_file(f"first/{name}"), rtol=0, atol=0)


@pytest.mark.slow
def test_an_error_of_all_ranks_leaves_them_usable(ranks):
    def refuse(gaps):
        raise RunError(f"{len(gaps)} gaps")

    _, config = make_pair(ranks)
    with pytest.raises(RunError, match=r"^85 gaps"):
        ranks.update(make_batches()[0], config.make_algorithm(), 0, 1e-3, refuse)
    assert not ranks.partially_updated and update(ranks, config, make_batches()[0])["grad_norm"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"), [(signal.SIGKILL, "rank 1 died: it was killed"), (signal.SIGSTOP, "rank 1 did not answer")]
)
def test_a_rank_that_dies_or_is_stuck_ends_the_step_and_the_others(tiny_folder, fault, message, monkeypatch):
    monkeypatch.setattr("sandgym.trainer.sharding.learner.GRACE_SECONDS", 1)

    def fail_in_the_middle(learner):
        if learner.weights.ranks.index == 1:
            time.sleep(0.2)
            os.kill(os.getpid(), fault)
        return learner.weights.logits([[3, 4]], 1)

    with start(tiny_folder, rank_timeout=12) as (learner, group):
        with pytest.raises(RunError, match=message):
            learner.run(fail_in_the_middle)
        assert learner.partially_updated and not any(Path(f"/proc/{rank.pid}").exists() for rank in group.processes)


def test_the_audit_is_of_the_unscaled_and_unclipped_gradient_and_its_command_compares_two():
    def audit(name, dtype=torch.float32, batch=0, **learner):
        tiny_model(tie_word_embeddings=True).save_pretrained("model")
        config = TrainConfig(learner=learner)
        local = LocalLearner(PolicyModel(load_model("model", dtype, CPU)), config, TEMPERATURE)
        return update(local, config, make_batches()[batch], Path(f"{name}.safetensors"))

    norm = audit("plain", max_grad_norm=1e9)["grad_norm"]
    audit("clipped", max_grad_norm=1e-3, micro_batch_tokens=8)
    audit("half", torch.float16)
    audit("other", batch=1)
    assert compare_audits(Path("plain.json"), Path("clipped.json")).norms == pytest.approx((norm, norm), rel=1e-4)
    assert cli_in_process("audit", "plain.json", "clipped.safetensors").returncode == 0
    assert cli_in_process("audit", "plain.json", "half.json").returncode == 1
    assert cli_in_process("audit", "plain.json", "half.json", "--tolerance", 0.05).returncode == 0
    assert "different tokens" in cli_in_process("audit", "plain.json", "other.json").stdout
    Path("half.safetensors").write_bytes(Path("other.safetensors").read_bytes())
    assert "has changed" in cli_in_process("audit", "plain.json", "half.json").stderr
