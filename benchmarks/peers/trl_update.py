"""Runs TRL's GRPOTrainer on given episodes, with its defaults: gradient checkpointing, and 8 rows in a pass."""

from itertools import chain

from datasets import Dataset
from peers.trl_step import Stopwatch
from trl import GRPOConfig, GRPOTrainer


def alternate(completions: list[object], **_: object) -> list[float]:
    """Reward every other episode, as sandgym's side does."""
    return [float(number % 2) for number in range(len(completions))]


def time_updates(model: str, dtype: str, batches: list[list[list[list[int]]]]) -> dict[str, float]:
    """Take a step on each batch, and return the last one's time and trained tokens."""
    remaining = iter(batches)
    masks = []

    def replay(prompts: list[str], trainer: GRPOTrainer) -> dict[str, list]:
        batch = next(remaining)
        masks[:] = [[index % 2 for index, ids in enumerate(pieces) if index for _ in ids] for pieces in batch]
        return {
            "prompt_ids": [pieces[0] for pieces in batch],
            "completion_ids": [list(chain(*pieces[1:])) for pieces in batch],
            "logprobs": [[0.0] * len(mask) for mask in masks],
            "env_mask": masks,
        }

    config = GRPOConfig(
        output_dir="out",
        use_cpu=True,
        bf16=dtype == "bfloat16",
        num_generations=len(batches[0]),
        max_completion_length=2048,
        max_steps=len(batches),
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    assert config.gradient_checkpointing and config.per_device_train_batch_size == len(batches[0])
    rows = Dataset.from_list([{"prompt": "a"}] * len(batches))
    watch = Stopwatch()
    trainer = GRPOTrainer(model, alternate, args=config, train_dataset=rows, callbacks=[watch], rollout_func=replay)
    trainer.train()
    assert all(line["grad_norm"] > 0 for line in trainer.state.log_history if "grad_norm" in line)
    return {"seconds": watch.ends[-1] - watch.ends[-2], "tokens": sum(map(sum, masks))}
