"""Measures the coordinating process of a run with Ray workers, when the engine and the sandboxes take no time.

The scheduler, the relay of each turn's request and the run folder's log are real, and there is no learner. All
episodes of a step are in flight at once. Run it by scripts/offline.sh.
"""

import asyncio
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from growth import InstantEngine
from measure import MODEL, Metrics, read_peak_mb, run_in_subprocess

import sandgym
from sandgym.policy.engine import Completion, Request

EPISODES = 8000
GROUP_SIZE = 8
TURNS = 10
WORKERS = 2


class InstantSandbox:
    workdir = "/"

    async def exec(self, command: str, **_: object) -> sandgym.Result:
        return sandgym.Result(output="one line of output\n" * 10, exit_code=0)

    @asynccontextmanager
    async def grading(self) -> AsyncIterator["InstantSandbox"]:
        yield self


class InstantProvider(sandgym.Provider):
    def capabilities(self, spec: sandgym.SandboxSpec) -> sandgym.Capabilities:
        return sandgym.Capabilities(memory=True, processes=True, storage=True)

    @asynccontextmanager
    async def open(self, spec: sandgym.SandboxSpec) -> AsyncIterator[InstantSandbox]:
        yield InstantSandbox()


class GatheringEngine(InstantEngine):
    """Holds back first turns until `in_flight` episodes have begun, as otherwise the first would end before that."""

    def __init__(self, ids: tuple[int, ...], in_flight: int) -> None:
        super().__init__(ids)
        self._in_flight = in_flight
        self._begun = 0
        self._all_begun = asyncio.Event()

    async def generate(self, request: Request) -> Completion:
        if request.turn == 0:
            all_begun = self._all_begun
            self._begun += 1
            if self._begun % self._in_flight == 0:
                all_begun.set()
                self._all_begun = asyncio.Event()
            await all_begun.wait()
        return await super().generate(request)


async def grade(shell: sandgym.Shell) -> float:
    return 1


@sandgym.family
def listings(draw: sandgym.Draw) -> sandgym.Task:
    return sandgym.Task(steps=(sandgym.Step(instruction=f"List folder {draw.rng.random()}.", grader=grade),))


def measure_coordinator(in_flight: int) -> Metrics:
    """Play `EPISODES` episodes, `in_flight` at a time."""
    from sandgym.integrations.ray.cluster import connect
    from sandgym.loops.config import load_config
    from sandgym.loops.training.scheduler import RolloutScheduler
    from sandgym.policy.chat import Policy
    from sandgym.policy.models import load_tokenizer
    from sandgym.policy.rendering.template import Template
    from sandgym.runs.checkpoints import Cursor

    template = Template(load_tokenizer(MODEL), {})
    engine = GatheringEngine(template.encode("```bash\nls\n```<|im_end|>"), in_flight)
    settings = {"tasks": "coordinator:listings", "provider": "coordinator:InstantProvider", "algorithm": "ppo"}
    settings |= {"workers": WORKERS, "concurrency": in_flight, "limits": {"turns": TURNS}, "eval": {"enabled": False}}
    config = load_config(settings, {"groups_per_step": in_flight // GROUP_SIZE, "steps": EPISODES // in_flight})

    async def play(folder: sandgym.RunFolder) -> Metrics:
        async with connect(config) as cluster, cluster.start_workers("train") as workers:
            workers.connect(Policy(engine, template, 10**6, 1.0), folder.add_episode)
            idle_mb = read_peak_mb()
            started, cpu_started = time.monotonic(), time.process_time()
            turns = 0
            async with RolloutScheduler(config, config.task_set(), workers, 0, Cursor()) as scheduler:
                for step in range(config.steps):
                    scheduler.set_sampler_version(step)
                    turns += sum(len(e.turns) for group in await scheduler.next_batch() for e in group.episodes)
                    scheduler.mark_batch_consumed()
            assert turns == EPISODES * TURNS
            return {
                "turns a second": turns / (time.monotonic() - started),
                "CPU ms a turn": 1000 * (time.process_time() - cpu_started) / turns,
                "idle MB": idle_mb,
            }

    with tempfile.TemporaryDirectory() as scratch:
        return asyncio.run(play(sandgym.RunFolder(Path(scratch))))


if __name__ == "__main__":
    for count in (400, 4000):
        figures = run_in_subprocess("coordinator:measure_coordinator", count)
        print(f"{count}:", ", ".join(f"{name} {value:.4g}" for name, value in figures.items()), flush=True)
