"""The bash agent, budgets and the agent's clock."""

import asyncio

import pytest
from helpers import block, find_pids, make_runner, make_task, play, scripted_policy, unique_sleep
from hypothesis import given
from hypothesis import strategies as st

from sandgym.agents.bash import CUT_OFF, NO_COMMAND, BashAgent
from sandgym.agents.code_blocks import parse_command
from sandgym.loops.rollout.job import Job
from sandgym.policy.rendering.reasoning import split_reasoning
from sandgym.records import Message, Turn


def ending(episode):
    return episode.outcome, episode.reason, episode.reward


@pytest.mark.parametrize(
    ("reply", "command"),
    [
        ("Let me look.\n```bash\nls -l\n```\nThen more.", "ls -l"),
        ("Like so: ```sh\r\nls\r\n```", "ls"),
        ("```\nls\n```\n```bash\nrm x\n```", "ls"),
        ("```python\nprint(1)\n```\n```bash\nls\n```", "ls"),
        ("1. Run\n   ```bash\n   cat <<E\n   a\n   E\n   ```", "cat <<E\na\nE"),
        ("````bash\ncat <<E\n```\nE\n````", "cat <<E\n```\nE"),
        ("<think>\n```bash\nrm x\n```\n</think>\n```bash\nls\n```", "ls"),
        ("maybe\n```bash\nrm x\n```\n</think>\n```bash\nls\n```", "ls"),
        ("```bash\necho '</think>'\n```", "echo '</think>'"),
        ("<think>\n```bash\nrm x\n```", None),
        ("```bash\nrm -rf /tm", None),
        ("```bash\n\n```", None),
        ("ls", None),
    ],
)
def test_the_command_in_a_reply(reply, command):
    assert parse_command(split_reasoning(reply)[1]) == command


@given(
    st.text(st.characters(exclude_characters="`<")),
    st.from_regex(r"[!-_a-~]([ -_a-~]*[!-_a-~])?", fullmatch=True).filter(lambda text: "<<" not in text),
    st.text(),
)
def test_a_block_is_found_whatever_surrounds_it(before, command, after):
    assert parse_command(f"{before}\n{block(command)}\n{after}") == command


async def test_the_model_sees_each_result_and_submits(tokenizer):
    policy = scripted_policy(tokenizer, [block("echo hi; false"), block("touch done"), block("submit")])
    episode = await play(make_task(), BashAgent(), policy)
    assert ending(episode) == ("ok", "done", 1)
    assert episode.turns == (
        Turn("echo hi; false", "hi\n", 1, reply=1),
        Turn("touch done", "", 0, reply=3),
        Turn("submit", "", None, reply=5),
    )
    assert "user\nhi\n[exit code 1]<|im_end|>" in tokenizer.decode(episode.trajectory.rows()[0].ids)


async def test_a_malformed_reply_is_an_observation(tokenizer):
    malformed = ['{"name": "ba', "null", "[1, 2]", '{"arguments": {}}', "```bash\nls", ""]
    policy = scripted_policy(tokenizer, [*malformed, block("touch done"), block("submit")])
    episode = await play(make_task(), BashAgent(), policy)
    assert episode.turns[:6] == tuple(Turn(None, NO_COMMAND, None, reply=2 * n + 1) for n in range(6))
    assert ending(episode) == ("ok", "done", 1)


async def test_running_out_of_turns_is_graded(tokenizer):
    policy = scripted_policy(tokenizer, [block("touch done")] * 9)
    assert ending(await play(make_task(turns=2), BashAgent(), policy)) == ("policy_limit", "turns", 1)
    assert len(policy.engine.requests) == 2
    assert ending(await play(make_task(), ["touch done", "rm done"], turns=1)) == ("policy_limit", "turns", 1)
    assert ending(await play(make_task(), ["touch done"], turns=1)) == ("ok", "done", 1)


@pytest.mark.parametrize("last", [block("ls " * 50), block("submit") + " and more" * 50])
async def test_a_last_turn_that_stops_on_length_is_neither_done_nor_malformed(tokenizer, last):
    policy = scripted_policy(tokenizer, [block("touch done"), last])
    episode = await play(make_task(), BashAgent(), policy, turns=2, tokens_per_turn=20)
    assert ending(episode) == ("policy_limit", "tokens", 1)
    assert episode.turns[1].observation == CUT_OFF


async def test_a_reply_is_clamped_to_the_context_and_finished_work_keeps_its_reward(tokenizer):
    agent, task = BashAgent(system=""), make_task()
    policy = scripted_policy(tokenizer, [])
    prompt = len(policy.template.encode_conversation([Message("user", task.steps[0].instruction)]).ids)
    policy = scripted_policy(tokenizer, [block("touch done")], context=prompt + 10)
    assert ending(await play(task, agent, policy, tokens_per_turn=20)) == ("policy_limit", "context", 1)
    assert [request.max_tokens for request in policy.engine.requests] == [10]


async def test_observations_are_clipped():
    episode = await play(make_task(), ["seq 100000"], observation_bytes=20)
    assert episode.turns[0].observation == "1\n2\n3\n4\n5\n\n[... 588875 bytes cut ...]\n99\n100000\n"


async def test_a_commands_timeout_is_an_observation():
    episode = await play(make_task(), ["echo a; sleep 99", "touch done"], command_seconds=0.5)
    assert episode.turns[0] == Turn("echo a; sleep 99", "a\n\n[timed out after 0.5 s]", 124)
    assert ending(episode) == ("ok", "done", 1)


async def test_out_of_time_the_command_is_killed_before_grading():
    task = make_task(f"sleep 1; {make_task().steps[0].grader.files['test.sh'].splitlines()[1]}", agent_seconds=0.5)
    episode = await play(task, ["echo started; sleep 1; touch done"], agent_seconds=99)
    assert ending(episode) == ("policy_limit", "time", 0)
    assert episode.turns[0].observation.startswith("started\n")


async def test_an_agent_that_hangs_runs_out_of_time():
    sleep = unique_sleep()

    class Hanging:
        async def run(self, env, chat):
            await env.step("touch done")
            await env.sandbox.exec(sleep)

    assert ending(await play(make_task(), Hanging(), agent_seconds=0.5)) == ("policy_limit", "time", 1)
    assert not find_pids(sleep)


async def test_waiting_for_the_engine_or_the_quota_is_not_the_agents_time(tokenizer):
    runner = make_runner(BashAgent(), slots=1)
    policies = [scripted_policy(tokenizer, [block("touch done"), block("submit")], delay=d) for d in (1.2, 0)]
    jobs = [Job(task=make_task(agent_seconds=1), group="g", policy=policy) for policy in policies]
    slow, queued = await asyncio.gather(*map(runner.run, jobs))
    assert ending(slow) == ending(queued) == ("ok", "done", 1)
    assert slow.timings["sampling"] > 2 and queued.timings["quota"] > 2


async def test_an_engine_or_an_agent_that_fails_aborts_the_episode(tokenizer):
    episode = await play(make_task(), BashAgent(), scripted_policy(tokenizer, [block("touch done")]))
    assert (episode.outcome, episode.reward, len(episode.turns)) == ("aborted", None, 1)


async def test_a_limit_met_inside_an_agents_task_group_is_graded():
    class Parallel:
        async def run(self, env, chat):
            await env.step("touch done")
            async with asyncio.TaskGroup() as group:
                group.create_task(env.step("true"))

    assert ending(await play(make_task(turns=1), Parallel())) == ("policy_limit", "turns", 1)


async def test_a_first_prompt_that_does_not_fit_is_not_the_policys_fault(tokenizer):
    episode = await play(make_task(), BashAgent(), scripted_policy(tokenizer, [], context=10))
    assert episode.outcome == "aborted" and "limits.context" in episode.reason
