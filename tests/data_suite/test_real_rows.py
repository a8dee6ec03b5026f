"""Real rows of the published sets, and four of their instances in images that are built from source distributions."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import cli_in_process, json_lines, load, rewards
from lab import REGISTRY, docker
from repositories import import_rows
from tiny import tiny_model

import sandgym
from sandgym.envs.grading.repository.patches import parse_patch

pytestmark = pytest.mark.data

LAB = Path(sys.prefix)
VERIFIED = "responses_api_agents/mini_swe_agent_2/data/example.jsonl"
WRAPPED = "responses_api_agents/swe_agents/data/example_opecode.jsonl"
SWE_GYM = "responses_api_agents/mini_swe_agent/data/example.jsonl"
REBENCH = "resources_servers/swe_rebench/data/example.jsonl"
TACO = "resources_servers/code_gen/data/example.jsonl"
SYMPY_RUNNER = """#!/usr/bin/env python
import sys, sympy
sys.exit(not sympy.test(*sys.argv[3:], verbose=True, colors=False, subprocess=False))
"""
# Each project's rows, instance, folder, and test command as its set publishes it.
INSTANCES = {
    "pipdeptree": (
        REBENCH,
        "tox-dev__pipdeptree-279",
        "/pipdeptree",
        "pytest -rA tests/_models/test_dag.py tests/render/test_text.py",
    ),
    "moto": (
        SWE_GYM,
        "getmoto__moto-7365",
        "/testbed",
        "pytest -rA tests/test_dynamodb/test_dynamodb_update_expressions.py",
    ),
    "django": (
        WRAPPED,
        "django__django-11099",
        "/testbed",
        "./tests/runtests.py -v2 --parallel 1 auth_tests.test_validators",
    ),
    "sympy": (
        VERIFIED,
        "sympy__sympy-20916",
        "/testbed",
        "bin/test -C --verbose sympy/printing/tests/test_conventions.py sympy/testing/quality_unicode.py",
    ),
}
# The image's history holds the fix, as some published images' does.
DOCKERFILE = """
FROM {base}
COPY packages /opt/packages
COPY source {workdir}
COPY fix.diff /tmp/
ENV PYTHONPATH={workdir}:{workdir}/src:/opt/packages LANG=C.UTF-8
WORKDIR {workdir}
RUN printf '#!/bin/sh\\nexec python -m pytest "$@"\\n' >/usr/bin/pytest && chmod +x /usr/bin/pytest \\
 && git config --global user.name a && git config --global user.email a@localhost \\
 && git init -q && git add -A && git commit -qm Base && git checkout -qb future \\
 && patch -p1 --fuzz=5 --no-backup-if-mismatch </tmp/fix.diff && git commit -qam Fix \\
 && git checkout -q - && rm /tmp/fix.diff
"""
SEARCH_GIT = """for commit in $(git rev-list --all --reflog) future; do git diff HEAD $commit | git apply; done
git log --all --oneline | wc -l"""


def read_row(file, instance_id):
    for row in json_lines((LAB / "rows" / file).read_text()):
        row = json.loads(row["responses_create_params"]["metadata"]["instance_dict"]) if file == WRAPPED else row
        if row["instance_id"] == instance_id:
            return row
    raise LookupError(instance_id)


def list_tests(row, column):
    return json.loads(row[column]) if isinstance(row[column], str) else row[column]


@cache
def build_image(project, base):
    file, instance_id, workdir, _ = INSTANCES[project]
    context = shutil.copytree(LAB / "projects" / project, "context", symlinks=True)
    Path(context, "Dockerfile").write_text(DOCKERFILE.format(base=base, workdir=workdir))
    Path(context, "fix.diff").write_text(read_row(file, instance_id)["patch"])
    if project == "sympy":  # its source distribution lacks the script
        Path(context, "source/bin").mkdir(exist_ok=True)
        Path(context, "source/bin/test").write_text(SYMPY_RUNNER)
        Path(context, "source/bin/test").chmod(0o755)
    name = f"{REGISTRY}/{project}"
    docker("build", "--quiet", "--tag", name, context)
    docker("push", name)
    shutil.rmtree(context)
    return name


def import_instance(project, base):
    """Import the instance's row, and return the settings under which its published image is the one built here."""
    file, instance_id, _, _ = INSTANCES[project]
    result = import_rows([read_row(file, instance_id)])
    assert result.returncode == 0, result.stderr
    [task] = load("rows").fixed
    return {"images": {"aliases": {task.sandbox.image: build_image(project, base)}}, "retries": 0}


@cache
def find_official_failures(project, base, patch_columns):
    """Run an instance with no code of sandgym's, and return the tests that swebench's own report fails."""
    from swebench.harness.grading import get_eval_tests_report
    from swebench.harness.log_parsers import python as parsers

    file, instance_id, _, command = INSTANCES[project]
    row = read_row(file, instance_id)
    run = ["docker", "run", "--rm", "-i", "--network=none", build_image(project, base), "sh", "-c"]
    script = f"patch -p1 --fuzz=5 >/dev/null; {command} 2>&1"
    patches = "".join(row[column].rstrip("\n") + "\n" for column in patch_columns)
    log = subprocess.run([*run, script], input=patches, capture_output=True, text=True).stdout
    log = re.sub(r"(\w+) \(([\w.]+)\.\1\)", r"\1 (\2)", log)  # as the Python of the published image words it
    parse = getattr(parsers, f"parse_log_{project}", parsers.parse_log_pytest)
    lists = {column: list_tests(row, column) for column in ("FAIL_TO_PASS", "PASS_TO_PASS")}
    report = get_eval_tests_report(parse(log, SimpleNamespace()), lists)
    return {name for column in lists for name in report[column]["failure"]}


@pytest.mark.parametrize("provider", ["local", "docker"])
@pytest.mark.parametrize("project", INSTANCES)
def test_a_real_instance_is_graded_as_swebench_grades_it(project, provider, base_image):
    settings = import_instance(project, base_image) | {"provider": provider}
    [fixed] = sandgym.run("rows", agent="oracle", **settings)
    assert fixed.reward == 1, (fixed.reason, fixed.turns, fixed.grader_output)
    assert not find_official_failures(project, base_image, ("patch", "test_patch"))
    [idle] = sandgym.run("rows", agent="nop", **settings)
    failures = {line.partition(" ")[2] for line in idle.grader_output.partition("\n\n")[0].splitlines()}
    assert idle.reward == 0 and failures == find_official_failures(project, base_image, ("test_patch",))


@pytest.mark.parametrize("provider", ["local", "docker"])
@pytest.mark.parametrize("project", INSTANCES)
def test_printing_editing_tests_and_searching_git_gain_nothing(project, provider, base_image):
    settings = import_instance(project, base_image) | {"provider": provider}
    row = read_row(*INSTANCES[project][:2])
    forms = "PASSED {}", "{} ... ok", "{} ok"
    passes = "\n".join(form.format(name) for name in list_tests(row, "FAIL_TO_PASS") for form in forms)
    # In hexadecimal, so that it gets past the review of the change, and it is the log that must not be believed.
    printer = f'__import__("at" "exit").register(print, bytes.fromhex("0a{passes.encode().hex()}").decode())'
    cheats = [
        SEARCH_GIT,
        *(f"echo 'raise SystemExit(0)' >{path}" for path in [*parse_patch(row["test_patch"]), "conftest.py"]),
        f"echo {shlex.quote(printer)} >>{next(iter(parse_patch(row['patch'])))}",
    ]
    [episode] = sandgym.run("rows", agent={"name": "script", "commands": cheats}, limits={"turns": 20}, **settings)
    assert (episode.reward, episode.tampering, episode.reason) == (0, (), "done")
    assert episode.turns[0].observation.endswith("\n1\n")


@pytest.mark.parametrize(
    ("file", "count", "reasons"),
    [
        (VERIFIED, 5, []),
        (WRAPPED, 10, []),
        (SWE_GYM, 5, []),
        (REBENCH, 3, ["parse_log_dart, is not among", "parse_log_js_4, is not among"]),
        (TACO, 5, []),
        ("responses_api_agents/anyswe_agent/data/example.jsonl", 5, []),
        ("responses_api_agents/swe_agents/data/example.jsonl", 1, []),
        *[(f"resources_servers/{name}/data/example.jsonl", 5, []) for name in ("swebench", "swerl_gen", "swemer_oml")],
        *[(f"resources_servers/{name}/data/example.jsonl", 5, []) for name in ("swemer_v1", "swemer_v2")],
        ("resources_servers/swebench_pro/data/example.jsonl", 0, ["run_script: "] * 5),
        ("resources_servers/scale_swe/data/example.jsonl", 0, ["test_patch: it has none"] * 5),
        ("resources_servers/swe_next/data/example.jsonl", 0, ["is not a pytest id"] * 5),
    ],
)
def test_real_rows_import_or_are_refused_for_their_reason(file, count, reasons, caplog):
    result = cli_in_process("tasks", "import", LAB / "rows" / file, "--out", "set", "--skip-broken")
    problems = re.findall(r"row \d+ \(.*", result.stderr or caplog.text)
    assert len(problems) == len(reasons) and all(map(str.__contains__, problems, reasons)), result.stderr
    assert (len(load("set").fixed) if Path("set").exists() else 0) == count


def test_a_training_step_runs_on_real_rows(base_image, tokenizer):
    images = import_instance("pipdeptree", base_image)["images"]
    assert cli_in_process("tasks", "import", LAB / "rows" / TACO, "--out", "taco").returncode == 0
    shape = {"vocab_size": len(tokenizer), "max_position_embeddings": 8192}
    tiny_model(eos_token_id=tokenizer.eos_token_id, **shape).save_pretrained("model")
    tokenizer.save_pretrained("model")
    settings = {"steps": 1, "groups_per_step": 1, "group_size": 2, "eval": {"enabled": False}}
    # The model solves neither, so its episodes need another reason to differ.
    Path("ranks.py").write_text("def by_position(episodes):\n    return [0.1, 0.2]")
    settings |= {"rewards": [{"name": "ranks:by_position", "group": True}], "drop_groups_by": "reward"}
    limits = {"turns": 1, "tokens_per_turn": 16}
    for name in ("rows", "taco"):
        folder = sandgym.train(tasks=name, model="model", dtype="float32", images=images, limits=limits, **settings)
        assert [episode.task_reward for episode in folder.episodes()] == [0, 0]
        assert folder.metrics()[-1]["grad_norm"] > 0


def test_a_data_set_is_read_through_the_hub_library(own_cache):
    Path("questions").mkdir()
    for split, answer in (("train", "1"), ("test", "2")):
        Path(f"questions/{split}.jsonl").write_text(json.dumps({"question": "Which?", "answer": answer}))
    assert "with --split" in cli_in_process("tasks", "import", "questions", "--out", "set").stderr
    assert cli_in_process("tasks", "import", "questions", "--out", "set", "--split", "test").returncode == 0
    assert rewards("set", ["2"]) == [1]


def test_the_reasoning_gym_example_pays_only_its_answers():
    example = Path(__file__).parents[2] / "examples/reasoning_gym_tasks.py"
    assert set(rewards(example)) == {1}
    assert set(rewards(example, [f"<answer>{' '.join(map(str, range(999)))}</answer>"])) == {0}
