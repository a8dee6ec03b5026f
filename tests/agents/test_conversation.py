"""Dropping old output when the context fills, and subclassing the built-in agents."""

import runpy
from dataclasses import replace
from pathlib import Path

import pytest
from endpoint import completion, error_response
from endpoint import run_episode as run_episode
from exact_tokens import assert_exact
from helpers import block, call, make_task, play, scripted_policy

import sandgym
from sandgym.agents.conversation import DROPPED

COMMANDS = [*(f"seq {start} {start + 49}" for start in range(100, 900, 100)), "touch done"]
SCRIPTS = {
    sandgym.BashAgent: [*map(block, COMMANDS), block("submit")],
    sandgym.ToolsAgent: [*(call("shell", command=command) for command in COMMANDS), call("submit")],
}


@pytest.mark.parametrize("agent_class", SCRIPTS)
async def test_an_agent_goes_on_in_a_new_row_when_the_context_fills(tokenizer, agent_class):
    policy = scripted_policy(tokenizer, SCRIPTS[agent_class], context=1600)
    assert (await play(make_task(), agent_class(), policy, tokens_per_turn=60)).outcome == "policy_limit"

    policy = scripted_policy(tokenizer, SCRIPTS[agent_class], context=1600)
    episode = await play(make_task(), agent_class(drop_old_output=True), policy, tokens_per_turn=60)
    assert (episode.outcome, episode.reward) == ("ok", 1) and 2 <= len(episode.trajectory.rows()) <= 6
    assert_exact(policy, episode.trajectory)
    last_prompt = tokenizer.decode(policy.engine.requests[-1].prompt)
    assert all(text in last_prompt for text in ("Make a file", "seq 100", DROPPED, "825")) and "125" not in last_prompt


async def test_an_endpoints_refusal_drops_old_output_too(run_episode):
    def refuse(body):
        return error_response(400, "maximum context length exceeded") if len(str(body)) > 2400 else None

    replies = map(completion, SCRIPTS[sandgym.BashAgent])
    episode = await run_episode(*replies, refuse=refuse, agent={"name": "bash", "drop_old_output": True})
    assert (episode.outcome, len(episode.turns)) == ("ok", 10) and DROPPED in str(run_episode.requests[-1])


async def test_a_subclass_changes_the_prompt_the_actions_and_the_observations(tokenizer):
    class Terse(sandgym.BashAgent):
        def make_opening(self, env):
            return [sandgym.Message("user", f"Task: {env.instruction}")]

        async def act(self, env, reply):
            return await super().act(env, replace(reply, content=block(reply.content)))

        def format_observation(self, turn):
            return f"status {turn.exit_code}"

    episode = await play(make_task(), Terse(), scripted_policy(tokenizer, ["touch done", "submit"]))
    [(messages, _)] = episode.trajectory.conversations()
    assert episode.reward == 1 and messages[0].content.startswith("Task: ") and messages[2].content == "status 0"


async def test_the_example_agent_plans_and_then_acts(tokenizer):
    planner = runpy.run_path(str(Path(__file__).parents[2] / "examples/custom_agent.py"))["Planner"]()
    episode = await play(make_task(), planner, scripted_policy(tokenizer, ["I will touch it.", "touch done", "done"]))
    assert [turn.action for turn in episode.turns] == ["touch done"] and episode.solved
