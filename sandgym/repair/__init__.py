"""The tasks of the `repair` preset: one-line bugs in HumanEval's functions, made on first use.

`TASKS` has the training and the validation split, and `HELD_OUT` is for the end. No function is in two of the three.
"""

from sandgym.envs.task import Task


def __getattr__(name: str) -> list[Task]:
    if name not in ("TASKS", "HELD_OUT"):
        raise AttributeError(f"module 'sandgym.repair' has no attribute '{name}'")
    from sandgym.repair.tasks import list_tasks

    return list_tasks("held out") if name == "HELD_OUT" else list_tasks("train") + list_tasks("validation")
