"""Harbor folders, families, and the tasks that ship with the package."""

import sys

import pytest
from helpers import DONE_TEST, REWARD, load, make_step, make_task, rewards, write_files, write_task

import sandgym
from sandgym import ConfigError, Task

FAMILY = """
import sandgym

@sandgym.family
def numbers(draw):
    number = draw.rng.randrange(40)

    async def grade(shell):
        return await shell.download("n") == b"%d" % number

    step = sandgym.Step(instruction=f"Write {number} to n.", grader=grade, solution=f"printf {number} > n")
    return sandgym.Task(steps=(step,))
"""


@pytest.mark.parametrize("workdir", ["/app", "/srv/my work"])
def test_the_environment_folder_lands_in_the_working_directory(tmp_path, workdir):
    toml = "" if workdir == "/app" else f'[environment]\nworkdir = "{workdir}"'
    test = f'cmp "{workdir}/sub/data" <(printf "a\\r\\n") && [ -f "{workdir}/done" ] && echo 1 > {REWARD}'
    assert rewards(write_task(tmp_path / "t", toml, test, **{"sub/data": "a\r\n"})) == [1]


def test_each_phase_gets_its_own_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("A", "the host's")
    toml = '[environment.env]\nA = "${A:-a}"\n[solution.env]\nB = "b b"\n[verifier.env]\nC = 3'
    task = write_task(tmp_path / "t", toml, f'echo "$A,$B,$C"; echo 1 > {REWARD}', 'echo "$A,$B,$C"')
    [episode] = sandgym.run(task, agent="oracle")
    assert (episode.turns[0].observation, episode.grader_output) == ("a,b b,\n", "a,,3\n")


def test_files_saved_on_windows_give_the_same_result(tmp_path):
    def windows(text):
        return "\ufeff" + text.strip().replace("\n", "\r\n")

    texts = "[agent]\ntimeout_sec = 9", DONE_TEST + "true", "#!/bin/bash\ntouch done\ntrue"
    task = write_task(tmp_path / "tâche une", *map(windows, texts))
    assert (rewards(task), rewards(task, "nop")) == ([1], [0])


def test_old_spellings_and_canaries(tmp_path):
    folder = write_task(tmp_path / "t", 'version = "1.0"\n[environment]\nmemory = "2G"\nstorage = "512M"\ngpus = 0')
    (folder / "instruction.md").write_text("<!-- a canary string -->\n\n# Feed the bird\n")
    [task] = load(folder).fixed
    assert (task.sandbox.memory_mb, task.sandbox.storage_mb, task.sandbox.network) == (2048, 512, "no-network")
    assert task.steps[0].instruction == "# Feed the bird"


def test_unknown_keys_get_one_warning(tmp_path, caplog):
    load(write_task(tmp_path / "t", "colour = 1\n[environment]\nmemory_md = 1\n[metadata]\nanything = 1"))
    [warning] = caplog.messages
    assert warning.endswith("colour, environment.memory_md")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"toml": "[agent"}, "task.toml"),
        ({"toml": None}, "task.toml"),
        ({"toml": b"a = '\xe9'"}, "UTF-8"),
        ({"toml": "agent = 1"}, "agent"),
        ({"toml": "[agent]\ntimeout_sec = -1"}, "agent.timeout_sec"),
        ({"toml": "[agent]\nuser = 'bob'"}, "no user but root"),
        ({"toml": "[environment]\nos = 'windows'"}, "environment.os"),
        ({"toml": "[environment]\ngpus = 1"}, "environment.gpus"),
        ({"toml": "[environment.tpu]\ntype = 'v5'"}, "environment.tpu"),
        ({"toml": "[agent]\nnetwork_mode = 'public'\nallowed_hosts = ['a']"}, "allowlist"),
        ({"toml": "[[steps]]\nname = '../x'"}, "steps.0.name"),
        ({"toml": "[[steps]]\nname = 'a'"}, "steps/a/instruction.md"),
        ({"toml": "a = " + "[" * 5000}, "nested too deeply"),
        ({"toml": "#" * 2**23}, "limit of 4 MB"),
        ({"toml": "[environment]\nmemory = 'lots'"}, "environment.memory"),
        ({"toml": "[verifier.env]\nKEY = '${KEY}'"}, "host"),
        ({"test": None}, "test.sh"),
        ({"solution": None}, "solve.sh"),
    ],
)
def test_a_bad_task_is_refused_by_file_and_key(tmp_path, changes, named):
    with pytest.raises(ConfigError, match=named):
        rewards(write_task(tmp_path / "t", **changes))
    assert not (tmp_path / "runs").exists()


def test_a_folder_of_tasks_names_them_by_path_and_reports_all_its_problems(tmp_path):
    for name in ("a", "more/a", "more/b"):
        write_task(tmp_path / "set" / name)
    (tmp_path / "set/more/loop").symlink_to(tmp_path / "set")
    assert [task.id for task in load("set").fixed] == ["a", "more/a", "more/b"]
    for name in ("a", "more/b"):
        (tmp_path / "set" / name / "tests/test.sh").unlink()
    with pytest.raises(ConfigError, match=r"(?s)set/a/tests.*set/more/b/tests.*skip_broken"):
        load("set")
    write_task(tmp_path / "set/unsolved", solution=None)
    assert rewards("set", skip_broken=True) == [1]


def test_every_fixed_task_is_drawn_once_an_epoch(tmp_path):
    for name in "abcde":
        write_task(tmp_path / "set" / name)
    drawn = [load("set").draw(number, seed=0).id for number in range(10)]
    assert sorted(drawn[:5]) == sorted(drawn[5:]) == list("abcde") and drawn[:5] != drawn[5:]


def test_a_family_is_found_by_file_or_by_module(tmp_path):
    (tmp_path / "my_numbers.py").write_text(FAMILY)
    assert rewards("my_numbers.py", count=2) == rewards("my_numbers:numbers", count=2) == [1, 1]


def test_a_family_is_found_by_its_decorator_or_an_entry_point(tmp_path, monkeypatch):
    namespace = {}
    exec(FAMILY.replace("numbers", "in_a_notebook"), namespace)
    assert rewards("in_a_notebook", count=1) == rewards(namespace["in_a_notebook"], count=1) == [1]
    files = {"their_module.py": FAMILY, "theirs-1.dist-info/METADATA": "Name: theirs\nVersion: 1"}
    files["theirs-1.dist-info/entry_points.txt"] = "[sandgym.families]\ntheir-name = their_module:numbers"
    monkeypatch.syspath_prepend(write_files(tmp_path / "site", files))
    assert rewards("their-name", count=1) == [1]


def test_splits_are_seeded_and_disjoint_even_if_the_family_ignores_them(tmp_path):
    (tmp_path / "numbers.py").write_text(FAMILY)
    tasks = load("numbers.py")

    def list_instructions(split, seed):
        return [task.steps[0].instruction for task in tasks.list_split(split, 300, seed)]

    assert list_instructions("train", 1) == list_instructions("train", 1) != list_instructions("train", 2)
    assert list_instructions("eval", 1) == list_instructions("eval", 2)
    assert not set(list_instructions("eval", 0)) & set(list_instructions("train", 0))


def test_a_family_with_one_task_cannot_fill_both_splits():
    family = sandgym.family(lambda draw: Task(steps=(make_step(),)))
    with pytest.raises(ConfigError, match=r"draw\.rng"):
        family.task("train", 0), family.task("eval", 0)


@pytest.mark.parametrize("split", ["train", "eval"])
def test_bundled_tasks_are_solved_by_the_oracle_and_not_by_doing_nothing(split):
    assert set(rewards(["hello", "starter"], split=split, count=15)) == {1}
    assert set(rewards(["hello", "starter"], "nop", split=split, count=15)) == {0}


def test_the_look_first_kind_does_not_name_its_answer_and_punishes_guessing():
    tasks = [task for task in load("starter").list_split("eval", 100) if task.kind == "look-first"]
    for task in tasks:
        [answer] = [text.strip() for text in task.files.values() if ".txt" in text]
        assert f" {answer}" not in task.steps[0].instruction
    assert len(tasks) == 20
    assert set(rewards("starter", {"name": "script", "commands": ["rm *"]}, count=5)) == {0}


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: make_step(1), "a Script or a function"),
        (lambda: make_task(agent_seconds=-1), "more than 0"),
        (lambda: make_task(sandbox={"memory_mb": 1}), "SandboxSpec"),
        (lambda: make_task(files="missing"), "not a folder"),
        (lambda: make_task(files={"a": 1}), "text or bytes"),
        (lambda: sandgym.Verifier(files="missing"), "not a folder"),
    ],
)
def test_a_task_made_wrongly_is_refused(make, named):
    with pytest.raises(ValueError, match=named):
        make()


def test_a_verifier_takes_a_folder_by_its_name(tmp_path):
    async def grade(agent_shell, verifier_shell):
        return await verifier_shell.download("answer") == b"42"

    verifier = sandgym.Verifier(files=str(write_files(tmp_path / "given", {"answer": "42"})))
    assert rewards(Task(steps=(make_step(grade, verifier=verifier),)), "nop") == [1]


@pytest.mark.parametrize("name", ["tests/test.sh", "tests", "instruction.md", "task.toml", "environment", "solution"])
def test_a_link_out_of_the_task_is_refused(tmp_path, name):
    task = write_task(tmp_path / "task", data="")
    (task / name).rename(tmp_path / "outside")
    (task / name).symlink_to(tmp_path / "outside")
    with pytest.raises(ConfigError, match="link"):
        load(str(task))


def test_no_file_of_the_bugfix_families_is_named_like_a_standard_module():
    tasks = [task for split in ("train", "eval") for task in load("bugfix").list_split(split, 60)]
    assert not {name.removesuffix(".py") for task in tasks for name in task.files} & sys.stdlib_module_names
