"""Real runs for the viewer, traces and exports to read."""

from dataclasses import replace
from unittest.mock import patch

from helpers import block, call, make_runner, make_task, scripted_policy

from sandgym import RunFolder
from sandgym.agents.bash import BashAgent
from sandgym.agents.tools import ToolsAgent
from sandgym.loops.config import load_config
from sandgym.loops.rollout.job import Job

HOSTILE = (
    '</script></pre><script>document.title="owned"</script><img src=x onerror=document.title="owned">'
    "[bold red]rich[/] :smile: \x1b]0;owned\x07\x1b[2J\u202e"
)
SOLVING_COMMANDS = "ls", "touch done", "submit"
FAILING_COMMANDS = "ls", "submit"


async def record_episode(tokenizer, commands, name="g-0", *, tools=False, attempts=1, **changes):
    """Run an episode in which a scripted model gives `commands`. `name` is GROUP-MEMBER."""

    def format_reply(command):
        if tools:
            return call("submit") if command == "submit" else call("shell", command=command)
        return block(command)

    runner = replace(make_runner(ToolsAgent() if tools else BashAgent()), attempts=attempts)
    policy = scripted_policy(tokenizer, [format_reply(command) for command in commands])
    group, _, member = name.rpartition("-")
    job = Job(task=make_task(kind="chore", files={"notes": HOSTILE}), group=group, member=int(member), policy=policy)
    with patch("sandgym.envs.terminal.render_output", str):  # control codes can also come from a tool, or a stored run
        return replace(await runner.run(job), **changes)


def write_run_folder(path, episodes, **settings):
    config = load_config({"tasks": "hello", **settings}, {}).model_dump(mode="json")
    with RunFolder.create(path, config, "run") as folder:
        for episode in episodes:
            folder.add_episode(episode)
    return folder


async def mixed_run(path, tokenizer):
    """Write a run of two groups with a winner and a loser each, one of them with tools; two attempts; and an abort."""
    episodes = [
        await record_episode(tokenizer, commands, f"{agent}-{member}", tools=agent == "tools")
        for agent in ("bash", "tools")
        for member, commands in enumerate((SOLVING_COMMANDS, FAILING_COMMANDS))
    ]
    episodes.append(await record_episode(tokenizer, ("cat notes", "submit", *SOLVING_COMMANDS), "twice-0", attempts=2))
    episodes.append(await record_episode(tokenizer, ["ls"], "bash-2"))  # aborts, as its script runs out
    return write_run_folder(path, episodes)
