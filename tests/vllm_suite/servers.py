"""Real vLLM servers, started as a user would start them."""

import asyncio
import threading
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import httpx
import torch

from sandgym.policy.config import VllmConfig
from sandgym.policy.engines.vllm import launch


@contextmanager
def server(model, log, *, without=(), args=(), **overrides):
    """Start a server and yield its URL. `without` names flags and variables to leave out."""
    defaults = {"dtype": torch.float32, "device": torch.device("cpu"), "context": 1024, "sync": "folder"}
    requirements = launch.ServerRequirements(model=str(model), **defaults | overrides)
    [command] = launch.plan_servers(VllmConfig(args=args), requirements)
    env = {name: value for name, value in command.env.items() if name not in without}
    command = replace(command, argv=[word for word in command.argv if word not in without], env=env)
    command.env["PYTHONPATH"] = str(Path(__file__).parent)
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    process = launch.ServerProcess(command, VllmConfig(), log)
    try:
        try:
            yield asyncio.run_coroutine_threadsafe(process.start(), loop).result()
        finally:
            asyncio.run_coroutine_threadsafe(process.stop(), loop).result()
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def get(url, route):
    return httpx.get(url + route, trust_env=False).json()
