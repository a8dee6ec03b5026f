"""The openai engine against a scripted server. The vLLM suite has it against a real one."""

import pytest
from aiohttp import web
from endpoint import KEY, completion, error_response
from endpoint import run_episode as run_episode
from helpers import block

import sandgym


async def test_a_conversation_is_run_and_recorded_as_text(run_episode):
    episode = await run_episode(
        error_response(429), completion(block("echo hi")), completion(None), completion(block("submit"))
    )
    assert (episode.outcome, [turn.action for turn in episode.turns]) == ("ok", ["echo hi", None, "submit"])
    assert [segment.text for segment in episode.trajectory.segments[1:3]] == [block("echo hi"), "hi"]
    key, body = run_episode.requests[2]
    assert (key, body["model"], body["messages"][-1]) == (f"Bearer {KEY}", "m", {"role": "user", "content": "hi"})


async def test_the_newer_name_of_the_token_limit_is_used_where_it_is_asked_for(run_episode):
    await run_episode(error_response(400, "use max_completion_tokens"), completion(block("submit")))
    assert [body.get("max_completion_tokens") for _, body in run_episode.requests] == [None, 512]


async def test_a_full_context_is_a_limit(run_episode):
    episode = await run_episode(completion(block("ls")), error_response(400, "maximum context length exceeded"))
    assert (episode.outcome, episode.reason, episode.reward) == ("policy_limit", "context", 0)


@pytest.mark.parametrize("failure", [lambda: error_response(500, KEY), lambda: web.json_response({"choices": []})])
async def test_a_failing_server_aborts_and_its_key_is_not_stored(run_episode, tmp_path, failure):
    episode = await run_episode(failure(), failure(), completion("too late"))
    assert (episode.outcome, episode.reward) == ("aborted", None) and len(run_episode.requests) <= 2
    assert not any(KEY in path.read_text() for path in (tmp_path / "o").glob("*.*"))


@pytest.mark.parametrize("finish", ["error", "abort"])
async def test_a_reply_that_the_server_gave_up_on_is_asked_for_again_and_then_aborts(run_episode, finish):
    episode = await run_episode(
        completion("half", finish), completion(block("ls")), *(completion("", finish) for _ in "12")
    )
    assert (episode.outcome, episode.reward, [turn.action for turn in episode.turns]) == ("aborted", None, ["ls"])
    assert finish in episode.reason


async def test_a_key_that_a_reply_quotes_is_not_stored(run_episode, tmp_path):
    await run_episode(
        completion(block(f"echo {KEY}")), web.json_response({"error": KEY}), web.json_response({"error": KEY})
    )
    stored = (tmp_path / "o/episodes.jsonl").read_text()
    assert KEY not in stored and "echo ***" in stored


async def test_a_wrong_key_stops_the_run(run_episode):
    with pytest.raises(sandgym.RunError, match="OPENAI_API_KEY"):
        await run_episode(error_response(401))


def test_training_is_refused_with_the_reason():
    with pytest.raises(sandgym.ConfigError, match=r"openai cannot train.*exact tokens"):
        sandgym.train("demo", engine={"name": "openai", "url": "http://127.0.0.1:9/v1"})
