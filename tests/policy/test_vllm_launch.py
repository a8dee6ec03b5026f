"""Where vLLM's replicas are placed. Only the plan is checked: there is no GPU to start them on."""

import os

import pytest
import torch

from sandgym import ConfigError
from sandgym.loops.config import load_config
from sandgym.policy.config import VllmConfig
from sandgym.policy.engines.vllm.launch import ServerRequirements, plan_servers

GB = 2**30


@pytest.fixture
def place(monkeypatch):
    """A function that gives each replica's visible GPUs, tensor parallel size and memory fraction."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 5)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (24 * GB, 24 * GB))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,4,5,6,7")

    def place(sync="folder", learner_gb=9.6, **engine):
        requirements = ServerRequirements(
            model="m",
            dtype=torch.bfloat16,
            device=torch.device("cuda"),
            context=99,
            sync=sync,
            server_bytes=9 * GB,
            learner_bytes=learner_gb * GB,
        )
        commands = plan_servers(VllmConfig(command="true", **engine), requirements)
        return [(command.env["CUDA_VISIBLE_DEVICES"], command.argv[-3], command.argv[-1]) for command in commands]

    return place


def test_replicas_split_their_gpus_and_leave_memory_for_the_learner(place):
    assert place() == [("3", "1", "0.5")]
    assert place(learner_gb=20, gpu_memory=0.4) == [("3", "1", "0.4")]
    assert place(gpus=[1, 2, 3, 4], tensor_parallel=2, sync="nccl") == [("4,5", "2", "0.9"), ("6,7", "2", "0.9")]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"learner_gb": 12}, "vLLM needs 11 GB, and the learner leaves 10 GB"),
        ({"gpus": [5]}, "sees 5 GPUs"),
        ({"replicas": 2}, "GPU of its own"),
        ({"sync": "nccl"}, "within one GPU"),
    ],
)
def test_a_placement_that_cannot_work_is_refused(place, settings, message):
    with pytest.raises(ConfigError, match=message):
        place(**settings)


@pytest.fixture
def installed_vllm(tmp_path, monkeypatch):
    program = tmp_path / "environment/vllm"
    program.parent.mkdir()
    program.touch(0o755)
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{program.parent}")
    return program


def test_a_server_finds_the_programs_of_its_own_environment_first(installed_vllm):
    requirements = ServerRequirements(model="m", dtype=torch.float32, device=torch.device("cpu"), context=9)
    [command] = plan_servers(VllmConfig(command=str(installed_vllm)), requirements)
    assert command.env["PATH"].startswith(f"{installed_vllm.parent}:")


def test_vllm_is_the_default_on_a_gpu_where_it_is_installed(installed_vllm, monkeypatch):
    def engine(**settings):
        return load_config({"tasks": "hello", "model": "m"}, settings).engine.name

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert engine() == "embedded"
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert (engine(), engine(device="cpu"), engine(engine="embedded")) == ("vllm", "embedded", "embedded")
