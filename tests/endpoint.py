"""A scripted chat completions endpoint, and a fixture that runs an episode against it."""

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

import sandgym

KEY = "a-secret-key"


def completion(text, finish="stop", *, body=None, **message):
    choice = {"message": {"role": "assistant", "content": text, **message}, "finish_reason": finish}
    return web.json_response({"choices": [choice], **(body or {})})


def tool_call(name, arguments="{}", call_id="c1", **extra):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}, **extra}


def error_response(status, text="no", **headers):
    return web.Response(status=status, text=text, headers=headers)


@pytest.fixture
async def run_episode(monkeypatch):
    """A function that runs one episode against a server which sends the given responses in order.

    `refuse` is given each request's body, and may return a response to send in place of the next.
    """
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("NO_PROXY", "*")
    responses = []

    async def answer(request):
        body = await request.json()
        run_episode.requests.append((request.headers["Authorization"], body))
        refusal = run_episode.refuse(body)
        return responses.pop(0) if refusal is None else refusal

    async def run_episode(*script, refuse=lambda body: None, engine=None, **settings):
        responses.extend(script)
        run_episode.refuse = refuse
        engine = {"name": "openai", "url": str(server.make_url("/v1")), "retries": 1, **(engine or {})}
        return (await sandgym.run_async("hello", model="m", engine=engine, retries=0, out="o", **settings))[0]

    run_episode.requests, app = [], web.Application()
    app.router.add_post("/v1/chat/completions", answer)
    async with TestServer(app) as server:
        yield run_episode
