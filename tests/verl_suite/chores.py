"""Tasks, an agent and a provider for verl's workers to load."""

import os
import signal
from collections import Counter
from dataclasses import replace
from pathlib import Path

import sandgym
from sandgym import Message, SandboxSpec, Step, Task
from sandgym.providers.boat.provider import BoatProvider

graded, opened = Counter(), Counter()


@sandgym.family
def chores(draw):
    """Its episodes get 1, 1, 0 and 0 in turn, if they have worked in the sandbox."""
    name = f"{draw.split}-{draw.index}"

    async def grade(shell):
        if name == os.environ.get("FATAL_TASK") and not Path("died").exists():
            Path("died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        worked = await shell.download("worked") is not None
        graded[name] += 1
        return worked and graded[name] % 4 in (1, 2)

    step = Step(instruction=f"Say {draw.rng.randrange(1000)}.", grader=grade)
    return Task(steps=(step,), sandbox=SandboxSpec(env={"TASK": name}, memory_mb=1024))


class Talker:
    """Two replies with a command's output between them."""

    async def run(self, env, chat):
        messages = [Message("user", env.instruction)]
        messages.append((await chat.complete(messages)).message)
        messages.append(Message("user", (await env.step("touch worked; ls")).observation))
        await chat.complete(messages)


class Forgetter:
    async def run(self, env, chat):
        await chat.complete([Message("user", env.instruction)])
        await env.step("touch worked")
        await chat.complete([Message("user", "A summary.")])


class FlakyBoat(BoatProvider):
    """Docker refuses the first container of each training task, for its memory limit."""

    def open(self, spec):
        opened[name := spec.env["TASK"]] += 1
        return super().open(replace(spec, memory_mb=1) if name.startswith("train") and opened[name] == 1 else spec)
