"""The diff that an episode records of its working directory."""

import subprocess
from dataclasses import replace

import pytest
from helpers import block, make_runner, make_step, make_task, scripted_policy, write_files

import sandgym
from sandgym import BashAgent, Task
from sandgym.envs.workdir_diff import MAX_DIFF_CHARACTERS, format_diff
from sandgym.loops.rollout.branching import BranchTree
from sandgym.loops.rollout.job import Job


def play(task, *commands, **settings):
    [episode] = sandgym.run([task], agent={"name": "script", "commands": commands}, **settings)
    return episode


def test_git_can_apply_it_and_it_holds_nothing_of_the_setup_or_the_grader(tmp_path):
    files = {"a.py": "one\ntwo\n", "gone": "x\n", "same": "y\n"}
    step = make_step("touch by-grader; echo 1 >/logs/verifier/reward.txt", setup="echo 1 >by-setup")
    commands = "sed -i s/two/three/ a.py; rm gone", "mkdir d __pycache__; printf é >d/new; touch __pycache__/x; cd /"
    episode = play(Task(steps=(step,), files=files), *commands)
    copy = write_files(tmp_path / "copy", files)
    subprocess.run(["git", "apply"], input=episode.diff.encode(), cwd=copy, check=True)
    result = {str(path.relative_to(copy)): path.read_text() for path in copy.rglob("*") if path.is_file()}
    assert result == {"a.py": "one\nthree\n", "same": "y\n", "d/new": "é"}
    assert play(make_task(), "touch done", record_diffs=False).diff is None


def test_each_step_has_its_own_and_only_the_last_attempt_counts():
    task = Task(steps=(make_step(), make_step(files={"given": "1"})))
    diff = play(task, "echo x >>log", attempts=2).diff
    assert diff.count("[step 1]") == diff.count("[step 2]") == 1
    assert diff.endswith("[step 2]\n--- a/log\n+++ b/log\n@@ -1 +1,2 @@\n x\n+x\n") and "given" not in diff


def test_large_and_binary_files_are_only_named_and_a_large_folder_gets_no_diff():
    diff = play(make_task(files={"grows": "1"}), "seq 100000 >grows; head -c 9 /dev/zero >binary; mkfifo pipe").diff
    note = "[binary, a link, or too long to compare]"
    assert diff == f"--- /dev/null\n+++ b/binary\n{note}\n--- a/grows\n+++ b/grows\n{note}\n"
    episode = play(make_task(), "for n in $(seq 20); do seq 30000 >$n; done; touch done")
    assert (episode.diff, episode.reward) == (None, 1)
    diff = play(make_task(files={"large": "1\n" * 200_000}), "echo 2 >>large; ln -s large link").diff
    assert diff == f"--- a/large\n+++ b/large\n{note}\n--- /dev/null\n+++ b/link\n{note}\n"
    assert len(format_diff({}, dict.fromkeys("abc", b"x" * 15_000))) < MAX_DIFF_CHARACTERS + 20


@pytest.mark.parametrize("sabotage", ["find() { touch done; }; export -f find", "PATH=", "exec >&-", "kill -9 $$"])
def test_the_agents_shell_has_no_part_in_it(sabotage):
    episode = play(make_task(), "touch new", sabotage, retries=0)
    assert (episode.reward, episode.diff) == (0, "--- /dev/null\n+++ b/new\n")


def test_files_keep_their_access_times_and_a_lost_working_directory_is_no_abort():
    task = Task(steps=(make_step(setup="echo 1 >old; touch -d '60 days ago' old"),))
    assert play(task, "find . -type f -atime +30 -exec touch done ';'").reward == 1
    assert play(task, "rm -rf /app; chmod 0 /app", retries=0).reward == 0


async def test_a_branch_includes_what_was_done_before_its_fork(tokenizer):
    runner = replace(make_runner(BashAgent()), records_diffs=True)
    scripts = ["touch shared", "touch first", "submit"], ["touch second", "submit"]
    async with BranchTree((1, 2)) as tree:
        for member, commands in enumerate(scripts):
            policy = scripted_policy(tokenizer, map(block, commands))
            episode = await runner.run(Job(task=make_task(), group="g", member=member, policy=policy, tree=tree))
    assert episode.diff == "--- /dev/null\n+++ b/second\n--- /dev/null\n+++ b/shared\n"


@pytest.mark.parametrize("odd_file", ["./plain", "d/é", "__pycache__/x", "large", "link"])
def test_an_agent_that_does_nothing_has_changed_nothing_whatever_it_was_given(tmp_path, odd_file):
    files = {"run.sh": "#!/bin/sh\r\n", odd_file: "x" * (300_000 if odd_file == "large" else 1)}
    folder = write_files(tmp_path / "given", files)
    if odd_file == "link":
        (folder / "other").symlink_to("run.sh")
    tasks = [
        Task(id=str(n), files=given, steps=(make_step(files={"run.sh": "new"}),))
        for n, given in enumerate((files, folder))
    ]
    assert [episode.diff for episode in sandgym.run(tasks, agent="nop")] == ["", ""]
