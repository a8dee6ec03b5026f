"""The external agent and the gateway, with a small client. `agent_suite` has real programs."""

import asyncio
import time
from dataclasses import replace

import pytest
from agent_program import CLIENT
from exact_tokens import assert_exact
from helpers import call, find_pids, make_runner, make_task, play, scripted_policy, unique_sleep

from sandgym.agents.external import ExternalAgent
from sandgym.loops.rollout.job import Job

TOOLS = [{"type": "function", "function": {"name": "run", "parameters": {"type": "object"}}}]


async def run_program(program, policy, task=None, **limits):
    agent = ExternalAgent(command='python3 -c "$PROGRAM"', env={"PROGRAM": CLIENT + program})
    return await play(task or make_task(), agent, policy, **limits)


async def test_requests_that_extend_one_another_make_one_row_and_the_runs_settings_win(tokenizer):
    program = f"""
task = os.environ["SANDGYM_INSTRUCTION"]
first = ask(task, tools={TOOLS}, temperature=0, max_tokens=1)
function = first["tool_calls"][0]["function"]
os.system(json.loads(function["arguments"])["command"])
function["arguments"], first["content"] = json.dumps(json.loads(function["arguments"]), indent=2), None
print(ask(task, first, dict(role="tool", content=[dict(type="text", text="é")]), tools={TOOLS})["content"])
"""
    policy = scripted_policy(tokenizer, [call("run", command="touch done"), "Finished."])
    episode = await run_program(program, policy)
    assert (episode.outcome, episode.reward, episode.turns[-1].observation) == ("ok", 1, "Finished.\n")
    assert len(episode.trajectory.rows()) == 1 and {request.temperature for request in policy.engine.requests} == {1}
    assert_exact(policy, episode.trajectory)


async def test_parallel_and_rewritten_conversations_start_new_rows(tokenizer):
    program = """
replies = list(ThreadPoolExecutor().map(ask, "abc"))
ask("a", replies[0], "more")
ask("a", {"role": "assistant", "content": "a summary"}, "more")
"""
    policy = scripted_policy(tokenizer, list("12345"), delay=0.1)
    generate = policy.engine.generate
    first_three = asyncio.Barrier(3)
    durations = []

    async def generate_first_three_together(request):
        start = time.monotonic()
        if request.turn < 3:
            async with asyncio.timeout(20):
                await first_three.wait()
        completion = await generate(request)
        durations.append(time.monotonic() - start)
        return completion

    policy.engine.generate = generate_first_three_together
    episode = await run_program(program, policy)
    assert sorted(len(row.positions) for row in episode.trajectory.rows()) == [2, 2, 2, 4]
    assert episode.timings["sampling"] < sum(durations) - 0.1  # the first three overlapped
    assert_exact(policy, episode.trajectory)


async def test_an_episodes_secret_dies_with_it_and_bad_requests_are_refused(tokenizer):
    first = await run_program('ask("a"); print(os.environ["OPENAI_API_KEY"])', scripted_policy(tokenizer, ["1"]))
    program = f"""
good = {{"messages": [{{"role": "user", "content": "a"}}]}}
print(post(good, {first.turns[-1].observation.strip()!r}), post([]), post({{**good, "n": 2}}))
print(post(good, **{{"Content-Length": "99999999"}}), ask({{"role": "user", "content": [{{"type": "image_url"}}]}}))
ask("a")
"""
    episode = await run_program(program, scripted_policy(tokenizer, ["1"]))
    assert episode.turns[-1].observation.split() == ["401", "400", "400", "413", "400"]


@pytest.mark.parametrize(
    ("limits", "reason"), [({"turns": 2}, "turns"), ({"tokens": 3}, "tokens"), ({"agent_seconds": 2}, "time")]
)
async def test_a_limit_ends_the_program_before_the_grading(tokenizer, limits, reason):
    sleep = unique_sleep()
    running_at_grading = []

    async def grade(shell):
        running_at_grading.append(find_pids(sleep))
        return 1

    program = f'os.system("{sleep} &"); [ask(str(n)) for n in range(5)]; os.system("sleep 99")'
    episode = await run_program(program, scripted_policy(tokenizer, list("12345")), make_task(grade), **limits)
    assert (episode.outcome, episode.reason, episode.reward, running_at_grading) == ("policy_limit", reason, 1, [[]])


async def test_a_program_may_shorten_a_history_that_is_too_long(tokenizer):
    program = 'ask("a"); print(ask("word " * 200))'
    for more, outcome in (("", "policy_limit"), ('; ask("b")', "ok")):
        episode = await run_program(program + more, scripted_policy(tokenizer, list("12"), context=100))
        assert (episode.outcome, episode.turns[-1].observation) == (outcome, "400\n")


async def test_only_failures_that_the_policy_caused_are_graded(tokenizer):
    policy = scripted_policy(tokenizer, ["1"] * 9)
    broken = await play(make_task(), ExternalAgent(command="no-such-agent"), policy)
    assert broken.outcome == "aborted" and "command not found" in broken.reason
    assert (await play(make_task(), ExternalAgent(command="no-such-agent | cat"), policy)).outcome == "aborted"
    silent = await play(make_task(), ExternalAgent(command="sleep 99", idle_seconds=0.2), policy)
    assert silent.outcome == "aborted" and "no request" in silent.reason
    command = 'python3 -c "$PROGRAM"; sleep 99'
    stuck = ExternalAgent(command=command, env={"PROGRAM": CLIENT + "ask('a')"}, idle_seconds=2)
    assert (await play(make_task(), stuck, policy)).reason == "time"
    no_python = await play(make_task(), ExternalAgent(command="true", python="python9"), policy)
    assert no_python.outcome == "aborted" and "agent.python" in no_python.reason
    for sabotage in ("os.kill(os.getppid(), 9)", "os.system('rm -r /dev/shm/.[0-9a-f]*')", "1 / 0"):
        assert (await run_program(f"ask('a'); {sabotage}", policy)).reward == 0
    policy.engine.generate = None
    assert (await run_program("ask('a'); ask('b')", policy)).outcome == "aborted"


async def test_a_program_that_gives_up_on_a_slow_engine_is_not_graded(tokenizer, monkeypatch):
    monkeypatch.setattr("sandgym.agents.gateway.session.CLIENT_TIMEOUT_SECONDS", 0.05)
    policy = scripted_policy(tokenizer, ["1"], delay=60)
    episode = await run_program("import socket; socket.setdefaulttimeout(0.5); ask('a')", policy)
    assert episode.outcome == "aborted" and "raise its timeout" in episode.reason


async def test_a_program_that_keeps_hanging_up_is_not_graded(tokenizer):
    program = "import socket; socket.setdefaulttimeout(0.05)\nwhile True:\n  try: ask('a')\n  except OSError: pass"
    episode = await run_program(program, scripted_policy(tokenizer, ["1"] * 99, delay=60))
    assert episode.outcome == "aborted" and "hung up" in episode.reason


async def test_a_history_that_is_kept_between_steps_stays_one_row(tokenizer):
    program = f"""
history = json.load(open("history")) if os.path.exists("history") else []
history += ["Go.", reply := ask(*history, "Go.", tools={TOOLS})]
history += [dict(role="tool", content="ran", tool_call_id=reply["tool_calls"][0]["id"])]
json.dump([*history, ask(*history, tools={TOOLS})], open("history", "w"))
"""
    policy = scripted_policy(tokenizer, [call("run", step=1), "Done.", call("run", step=2), "Done."])
    episode = await run_program(program, policy, replace(make_task(), steps=make_task().steps * 2))
    assert len(policy.engine.requests) == 4 and len(episode.trajectory.rows()) == 1


async def test_a_program_that_fails_to_start_in_a_later_attempt_aborts_too(tokenizer):
    class SecondTimeBroken:
        async def run(self, env, chat):
            await (ExternalAgent(command="exit 3").run(env, chat) if env.attempt else env.step("true"))

    runner = replace(make_runner(SecondTimeBroken()), attempts=2)
    episode = await runner.run(Job(task=make_task(), group="g", policy=scripted_policy(tokenizer, [])))
    assert episode.outcome == "aborted" and "before any reply" in episode.reason
