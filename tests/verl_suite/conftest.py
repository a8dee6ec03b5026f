import os

import pytest


@pytest.fixture(autouse=True, scope="session")
def in_the_lab():
    if not os.environ.get("SANDGYM_LAB"):
        pytest.exit("THE VERL SUITE CANNOT RUN outside its lab: use `make test-verl`", 1)


@pytest.fixture
def config(tiny_folder):
    return {
        "model": str(tiny_folder),
        "tasks": "chores:chores",
        "agent": "chores:Talker",
        "provider": "local",
        "trainer": {"name": "verl"},
        "dtype": "float32",
        "limits": {"tokens_per_turn": 4, "context": 512},
        "learner": {"lr": 0.01},
        "steps": 2,
        "groups_per_step": 2,
        "group_size": 4,
        "eval": {"count": 2},
    }
