"""Writing verl's inputs: a Parquet row for each task draw, and the agent loop's registration."""

import os
from collections.abc import Iterable

import yaml

from sandgym.envs.datasets.taskset import TaskSet
from sandgym.errors import ConfigError
from sandgym.integrations.verl.shared_dir import SharedDir
from sandgym.loops.config import Config
from sandgym.loops.rollout.task_splits import TaskSplits

AGENT_LOOP_NAME = "sandgym"
SPARE_DRAWS = 2  # times those planned, for groups that abort whole. Past the last row, verl starts over


def write_inputs(config: Config, shared_dir: SharedDir, tasks: TaskSplits) -> None:
    """Write both data sets, and the file that tells verl which agent loop runs their rows."""
    draws = SPARE_DRAWS * config.steps * (config.groups_per_step + config.max_refills)
    digest = tasks.train.digest(config.seed)
    train_ids = (tasks.train.task_id_of_draw(draw, config.seed) for draw in range(draws))
    _write_dataset(shared_dir, "train", train_ids, digest)
    _write_dataset(shared_dir, "eval", tasks.held_out, digest)
    registration = {
        "name": AGENT_LOOP_NAME,
        "_target_": "sandgym.integrations.verl.loop.AgentLoop",
        "run": str(shared_dir.run),
        "directory": os.getcwd(),
    }
    shared_dir.registration.write_text(yaml.safe_dump([registration]))


def check_same_tasks(config: Config, shared_dir: SharedDir, tasks: TaskSet) -> None:
    """Raise ConfigError if a resumed run's draws have changed. verl's checkpoint holds only a position in the rows."""
    from pyarrow import parquet

    stored_digest = parquet.read_schema(shared_dir.dataset("train")).metadata[b"tasks"].decode()
    if stored_digest != tasks.digest(config.seed):
        raise ConfigError("tasks: they differ from those that this run was trained on; start a new run from its model")


def _write_dataset(shared_dir: SharedDir, split: str, task_ids: Iterable[str], digest: str) -> None:
    import pyarrow
    from pyarrow import parquet

    rows = [
        {
            "prompt": [{"role": "user", "content": task_id}],  # verl wants one. The agent writes the real one
            "agent_name": AGENT_LOOP_NAME,
            "data_source": split,
            "extra_info": {"index": draw, "task": task_id, "split": split},
        }
        for draw, task_id in enumerate(task_ids)
    ]
    temporary = shared_dir.dataset(f".{split}")
    parquet.write_table(pyarrow.Table.from_pylist(rows, metadata={"tasks": digest}), temporary)
    temporary.replace(shared_dir.dataset(split))
