"""Run folders, checkpoints and task sets that a release stored still open, export and resume."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
from helpers import json_lines, rewards
from safetensors.torch import load_file

import sandgym
from sandgym import RunFolder
from sandgym.cli.export import export
from sandgym.envs.grading.builtin.host_packages import read_host_packages
from sandgym.runs.folder import episode_to_json

RELEASES = sorted(Path(__file__).with_name("releases").iterdir())


@pytest.fixture(params=RELEASES, ids=lambda release: release.name, autouse=True)
def in_a_copy_of_the_release(request, tmp_path):
    shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)


@pytest.mark.parametrize("name", ["full", "lora", "evaluation"])
def test_a_run_folder_opens_whole(name):
    run = RunFolder.open(name)
    stored = json_lines(Path(name, "episodes.jsonl").read_text())
    opened = [json.loads(episode_to_json(episode)) for episode in run.episodes()]
    assert stored and [{key: new[key] for key in old} for old, new in zip(stored, opened, strict=True)] == stored
    assert run.metrics() == json_lines(Path(name, "metrics.jsonl").read_text())


@pytest.mark.parametrize("form", ["atif", "sft", "dpo", "numpy"])
def test_a_run_folder_exports(form):
    out = Path("exported.jsonl" if form in ("sft", "dpo") else "exported")
    assert export(Path("lora"), format=form, out=out) == 0
    files = list(out.iterdir()) if out.is_dir() else [out]
    assert files and all(path.stat().st_size for path in files)


@pytest.mark.parametrize("name", ["full", "lora"])
def test_a_resumed_run_logs_what_the_release_would_have(name):
    run = sandgym.train(f"{name}/config.yaml", out=name, resume=True, steps=4)
    assert [line["step"] for line in run.metrics()] == [0, 1, 2, 3, 4]
    for line, expected in zip(run.metrics()[3:], json.loads(Path("continued.json").read_text())[name], strict=True):
        numbers = [key for key in expected if not key.endswith("seconds") and key != "eval_kinds"]
        assert {key: line[key] for key in numbers} == pytest.approx({k: expected[k] for k in numbers}, 1e-3, 1e-4)
        assert line["grad_norm"] > 0


@pytest.mark.parametrize("name", ["full", "lora"])
def test_a_checkpoint_is_restored_and_evaluated(name):
    checkpoint = RunFolder.open(name).checkpoint()
    frozen = {"learner.lr": 1e-12, "restore": str(checkpoint), "steps": 3}
    restored = load_file(sandgym.train(f"{name}/config.yaml", **frozen).checkpoint() / "model.safetensors")
    torch.testing.assert_close(restored, load_file(checkpoint / "model.safetensors"))

    episodes = sandgym.run(config=f"{name}/config.yaml", model=str(checkpoint), count=2)
    stored = sorted((e for e in RunFolder.open(name).episodes() if e.split == "eval" and e.step), key=lambda e: e.draw)
    assert [e.trajectory.segments[1].ids for e in episodes] == [e.trajectory.segments[1].ids for e in stored]


def test_an_evaluation_resumes_without_repeating_an_episode():
    episodes = sandgym.run(config="evaluation/config.yaml", out="evaluation", resume=True, per_task=2)
    assert [episode.reward for episode in episodes] == [1] * 4
    assert len(list(RunFolder.open("evaluation").episodes())) == 4


def test_an_imported_task_set_pays_for_its_solutions_only():
    assert rewards("functions") == [1, 1] and rewards("functions", "nop") == [0, 0]


def test_a_mutated_task_set_pays_for_its_solutions_only():
    Path("bugs/base/.tools").mkdir()
    with zipfile.ZipFile("bugs/base/.tools/pytest.zip", "w") as archive:
        for name, data in read_host_packages(["pytest"]).items():
            archive.writestr(name, data)
    assert rewards("bugs") == [1] and rewards("bugs", "nop") == [0]
