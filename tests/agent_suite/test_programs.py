"""The real agent programs, with no network, against scripted replies."""

import os
import shutil
import subprocess
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
from exact_tokens import assert_exact
from forced_replies import force_reply
from helpers import REWARD, call, make_task, play, scripted_policy, write_task
from lab import IMAGES, REGISTRY
from mounted_python import PYTHON, SPEC
from tiny import tiny_model

import sandgym
from sandgym.agents.mix import build_agents
from sandgym.loops.config import load_config
from sandgym.loops.rollout.pool import RolloutPool
from sandgym.plugins import Choice
from sandgym.policy.engines.embedded.engine import EmbeddedEngine
from sandgym.providers.docker.provider import DockerProvider

pytestmark = [pytest.mark.agents, pytest.mark.timeout(900)]
SERVER = (Path(__file__).parents[1] / "mcp_server.py").read_text()
FIX = "echo 'echo Hello, world!' >greet.sh"
# Each program's call of a shell command, and its last reply.
PROGRAMS = {
    "codex": (lambda command: call("exec_command", cmd=command), "Done."),
    "opencode": (lambda command: call("bash", command=command), "Done."),
    "mini-swe-agent": (
        lambda command: call("bash", command=command),
        call("bash", command="echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"),
    ),
    "claude-code": (lambda command: call("Bash", command=command), "Done."),
    "qwen-code": (lambda command: call("run_shell_command", command=command), "Done."),
    "openhands": (lambda command: call("terminal", command=command), call("finish", message="Done.")),
}
TRAINED = {
    "codex": "exec_command",
    "opencode": "todowrite",
    "mini-swe-agent": "COMPLETE_TASK",
}  # by a word of the prompt
MCP_CALLS = {
    "codex": call("mcp__vault__get_secret", door=7),
    "opencode": call("vault_get_secret", door=7),
    "claude-code": call("mcp__vault__get_secret", door=7),
    "qwen-code": call("tool_call", name="mcp__vault__get_secret", arguments={"door": 7}),
    "openhands": call("get_secret", door=7),
}


def list_cases(names):
    return [pytest.param(name, marks=() if name in TRAINED else pytest.mark.more_agents) for name in names]


@pytest.fixture(scope="module")
def images():
    """Settings under which a task's image has no Python, no Node and no agent."""
    dockerfile = f"FROM {REGISTRY}/base\nRUN rm -r /usr/bin/python3* /usr/lib/python3* && ! command -v node\n"
    subprocess.run(
        ["docker", "build", "--quiet", "--tag", f"{REGISTRY}/bare", "-"], input=dockerfile.encode(), check=True
    )
    return {"default": f"{REGISTRY}/bare"}


async def run_one(policy, **settings):
    config = load_config({"provider": "docker", "retries": 0, **settings}, {})
    async with RolloutPool(config) as pool:
        [task] = config.task_set().fixed
        await pool.prepare([task], 1)
        [episode] = await pool.run(pool.make_jobs(task, "eval", 0, 1, policy))
    return episode


def test_the_learner_takes_a_step_on_three_programs_at_once(tokenizer, images, tmp_path, monkeypatch):
    shape = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "max_position_embeddings": 16384}
    model = tiny_model(**shape)
    model.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    sample = EmbeddedEngine.generate
    episodes_begun = Counter()

    async def generate(engine, request):
        """Fix the task in every other episode of each program."""
        prompt = tokenizer.decode(request.prompt)
        name = next((name for name, word in TRAINED.items() if word in prompt), None)
        if not name:  # the learner's probe
            return await sample(engine, request)
        call_shell, last_reply = PROGRAMS[name]
        episodes_begun[name] += request.turn == 0
        reply = last_reply if request.turn else call_shell(FIX if episodes_begun[name] % 2 else "cat greet.sh")
        return force_reply(model, request, [*tokenizer.encode(reply), tokenizer.eos_token_id])

    monkeypatch.setattr(EmbeddedEngine, "generate", generate)
    config = {"model": str(tmp_path / "model"), "tasks": "hello", "agent": list(TRAINED), "dtype": "float32"}
    config |= {"provider": "docker", "images": images, "limits": {"context": 16384}, "concurrency": 2}
    folder = sandgym.train(config, steps=1, groups_per_step=3, group_size=2, eval_every=0)
    [step] = [line for line in folder.metrics() if "grad_norm" in line]
    assert step["agent_success"] == dict.fromkeys(TRAINED, 0.5)
    assert (step["groups_trained"], step["aborted"], step["rows_per_episode"]) == (3, 0, 1)
    assert step["trained_tokens"] == step["sampled_tokens"] and step["logprob_gap"] < 1e-3 and step["grad_norm"] > 0


@pytest.mark.more_agents
@pytest.mark.parametrize("name", PROGRAMS)
async def test_a_program_solves_a_task_as_one_row(tokenizer, images, name):
    call_shell, last_reply = PROGRAMS[name]
    replies = [f"<think>\nhm\n</think>\n\nI look. {call_shell('cat greet.sh')}", call_shell(FIX), last_reply]
    policy = scripted_policy(tokenizer, replies, context=64_000)
    episode = await run_one(policy, tasks="hello", agent=name, images=images)
    assert (episode.outcome, episode.reward, len(episode.trajectory.rows())) == ("ok", 1, 1), episode.turns
    assert_exact(policy, episode.trajectory)


LONG_OUTPUT = call("exec_command", cmd="seq 1000 1399")
NEW_ROWS = {
    "codex": [LONG_OUTPUT, LONG_OUTPUT, "A summary.", call("exec_command", cmd=FIX), "Done."],
    "opencode": [
        call("task", description="Fix", prompt="Fix it.", subagent_type="general"),
        call("bash", command=FIX),
        "Fixed.",
        "Done.",
    ],
}


@pytest.mark.more_agents
@pytest.mark.parametrize(("name", "context"), [("codex", 13_000), ("opencode", 64_000)])
async def test_compaction_and_a_sub_agent_start_new_rows(tokenizer, images, name, context):
    policy = scripted_policy(tokenizer, NEW_ROWS[name], context=context)
    episode = await run_one(policy, tasks="hello", agent=name, images=images)
    assert (episode.outcome, episode.reward) == ("ok", 1) and len(episode.trajectory.rows()) > 1
    assert_exact(policy, episode.trajectory)


@pytest.mark.parametrize("name", list_cases(MCP_CALLS))
async def test_a_program_gets_the_tasks_mcp_server_in_its_own_config(tokenizer, name):
    [agent] = build_agents(Choice(name=name)).values()
    server = {
        "name": "vault",
        "transport": "stdio",
        "command": "bash",
        "args": ["-c", f"{PYTHON} /app/server.py stdio"],
    }
    spec = replace(SPEC, mounts={**SPEC.mounts, **await agent.install_program()})
    task = make_task(files={"server.py": SERVER}, sandbox=spec, mcp_servers=(server,))
    call_shell, last_reply = PROGRAMS[name]
    policy = scripted_policy(tokenizer, [MCP_CALLS[name], call_shell("touch done"), last_reply], context=64_000)
    episode = await play(task, agent, policy)
    assert (episode.outcome, episode.reward, len(episode.trajectory.rows())) == ("ok", 1, 1), episode.turns
    assert "sesame-7" in episode.trajectory.segments[2].text


async def test_a_provider_that_cannot_mount_gets_a_copy(tokenizer, images, monkeypatch, caplog):
    capabilities = DockerProvider.capabilities
    monkeypatch.setattr(DockerProvider, "capabilities", lambda *args: replace(capabilities(*args), mounts=False))
    policy = scripted_policy(tokenizer, [PROGRAMS["codex"][0](FIX), "Done."], context=64_000)
    episode = await run_one(policy, tasks="hello", agent="codex", images=images)
    assert episode.reward == 1 and "each sandbox gets a copy" in caplog.text, episode.reason


COMPOSE = """
services:
  main:
    depends_on: [mcp-server]
  mcp-server:
    build: ./server
"""
TOML = """
[environment]
network_mode = "no-network"

[[environment.mcp_servers]]
name = "vault"
transport = "streamable-http"
url = "http://mcp-server:8000/mcp"
"""


@pytest.mark.parametrize("name", ["tools", "codex"])
async def test_a_harbor_task_is_solved_through_the_mcp_server_in_its_sidecar(tokenizer, tmp_path, mcp_image, name):
    environment = {"Dockerfile": "FROM debian:12\nWORKDIR /app\n", "docker-compose.yaml": COMPOSE}
    environment["server/Dockerfile"] = f"FROM {mcp_image}\n"
    test = f"#!/bin/bash\ngrep -qx sesame-7 /app/secret.txt && echo 1 >{REWARD} || echo 0 >{REWARD}"
    task = write_task(tmp_path / "task", TOML, test, **environment)
    write = "echo sesame-7 >secret.txt"
    replies = [call("get_secret", door=7), call("shell", command=write), call("submit")]
    if name == "codex":
        replies = [MCP_CALLS[name], PROGRAMS[name][0](write), "Done."]
    episode = await run_one(
        scripted_policy(tokenizer, replies, context=64_000), tasks=str(task), agent=name, images=IMAGES
    )
    assert (episode.outcome, episode.reward, len(episode.trajectory.rows())) == ("ok", 1, 1), episode.reason
    assert "sesame-7" in episode.trajectory.segments[2].text


@pytest.fixture(scope="module")
def mcp_image(tmp_path_factory):
    """An image that serves MCP over HTTP, with the packages that `make test-agents` has fetched."""
    folder = tmp_path_factory.mktemp("server")
    shutil.copytree(os.environ["SANDGYM_MCP_PACKAGES"], folder, dirs_exist_ok=True)
    (folder / "server.py").write_text(SERVER)
    command = 'CMD ["python3", "/srv/server.py", "streamable-http"]'
    (folder / "Dockerfile").write_text(f"FROM {REGISTRY}/base\nCOPY . /srv\n{command}\n")
    subprocess.run(["docker", "build", "--quiet", "--tag", f"{REGISTRY}/vault", folder], check=True)
    return f"{REGISTRY}/vault"
