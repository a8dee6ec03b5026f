"""TRL's DPO, TRL on the exports, and the trackers. verl's environment has most of what they need."""

import math
import sys
from pathlib import Path

import pytest
import torch
from batches import gradients_of_update, make_episode, make_learner
from helpers import cli
from letters import tiny_config
from recorded import mixed_run
from tiny import tiny_model
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoTokenizer

import sandgym
from sandgym.records import Group

pytestmark = pytest.mark.verl


@pytest.mark.parametrize("kind", ["sft", "dpo"])
async def test_trl_takes_a_step_on_an_export(tokenizer, tiny_folder, monkeypatch, kind):
    monkeypatch.syspath_prepend(Path(sys.prefix, "apart"))  # verl fails where it can import a TRL this new
    import trl
    from datasets import load_dataset

    await mixed_run(Path("run"), tokenizer)
    assert cli("export", "run", "--format", kind, "--out", "rows.jsonl").returncode == 0
    rows = load_dataset("json", data_files="rows.jsonl", split="train", cache_dir="cache")
    settings = getattr(trl, f"{kind.upper()}Config")(
        "out", max_steps=1, logging_steps=1, use_cpu=True, bf16=False, report_to=[]
    )
    trainer = getattr(trl, f"{kind.upper()}Trainer")(model=str(tiny_folder), args=settings, train_dataset=rows)
    assert math.isfinite(trainer.train().training_loss) and trainer.state.log_history[0]["grad_norm"] > 0
    assert len(trainer.train_dataset) == {"sft": 3, "dpo": 2}[kind]


@pytest.mark.parametrize(("loss_type", "beta"), [("sigmoid", 0.1), ("sigmoid_norm", 5.0)])
def test_dpo_has_trls_loss_and_gradient(tiny_folder, monkeypatch, loss_type, beta):
    monkeypatch.syspath_prepend(Path(sys.prefix, "apart"))
    import trl
    from datasets import Dataset

    def load(seed):
        return tiny_model(seed=seed, vocab_size=AutoConfig.from_pretrained(tiny_folder).vocab_size)

    # Each pair has a prompt, and then replies with an observation between them.
    rows = [
        [(30, 31 + pair), (40 + n,) * (2 + n + pair), (60, 61, 62), (50, 51 + n)] for n in (0, 1) for pair in range(3)
    ]
    episodes = [make_episode(load(1), int(index < 3), row) for index, row in enumerate(rows)]
    dpo = {"length_normalize": loss_type == "sigmoid_norm"}
    learner = make_learner(load(0), algorithm="dpo", dpo=dpo, learner={"max_grad_norm": 1e9, "micro_batch_tokens": 8})
    learner.weights.module.load_state_dict(load(1).state_dict())
    metrics, [ours] = gradients_of_update(learner, [Group(tuple(episodes[pair::3])) for pair in range(3)])

    settings = trl.DPOConfig("out", loss_type=[loss_type], beta=beta, use_cpu=True, bf16=False, report_to=[])
    unused = Dataset.from_list([{"prompt": "a", "chosen": "b", "rejected": "c"}])
    tokenizer = AutoTokenizer.from_pretrained(tiny_folder)
    trainer = trl.DPOTrainer(load(1), load(0), settings, train_dataset=unused, processing_class=tokenizer)

    def pad(value_of):
        flat = [[value_of(token, index) for index, piece in enumerate(row) for token in piece] for row in rows]
        return pad_sequence([torch.tensor(values) for values in flat], batch_first=True)

    batch = {
        "input_ids": pad(lambda token, _: token),
        "attention_mask": pad(lambda *_: 1),
        "completion_mask": pad(lambda _, index: index % 2),
    }
    loss = trainer.compute_loss(trainer.model, batch)
    loss.backward()
    theirs = torch.cat([parameter.grad.flatten() for parameter in trainer.model.parameters()])
    print(f"loss differs by {abs(metrics['loss'] - loss.item()):.1e}, gradient by {(ours - theirs).abs().max():.1e}")
    assert abs(loss.item() - math.log(2)) > 0.01 and theirs.abs().max() > 0.01
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-5) and (ours - theirs).abs().max() < 1e-5


def test_metrics_reach_tensorboard_and_wandb_across_a_resume(tiny_folder, monkeypatch, caplog):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for name, value in {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(Path.cwd())}.items():
        monkeypatch.setenv(name, value)
    for steps in (2, 3):
        run = sandgym.train(
            tiny_config(tiny_folder, steps=steps, trackers=["tensorboard", "wandb"]), out="run", resume=True
        )
    scalars = EventAccumulator("run/tensorboard").Reload().Scalars("reward_mean")
    assert [(s.step, s.value) for s in scalars] == [
        (m["step"], pytest.approx(m["reward_mean"])) for m in run.metrics()[1:]
    ]
    logs = [path.read_bytes() for path in Path("run/wandb").glob("offline-*/*.wandb")]
    assert len(logs) == 2 and all(b"reward_mean" in data for data in logs) and "going on without" not in caplog.text
