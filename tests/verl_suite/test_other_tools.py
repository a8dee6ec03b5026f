"""TRL on the exports, and the trackers. They are here because verl's environment has most of what they need."""

import math
import sys
from pathlib import Path

import pytest
from helpers import cli
from letters import tiny_config
from recorded import mixed_run

import sandgym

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
