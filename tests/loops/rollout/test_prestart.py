"""Sandboxes that are started ahead of their episodes."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from letters import tiny_config

import sandgym
from sandgym.errors import ProviderError
from sandgym.loops.rollout.prestart import PrestartingProvider
from sandgym.loops.training.loop import TrainingLoop
from sandgym.providers import router
from sandgym.providers.base import SandboxSpec
from sandgym.providers.local.provider import LocalProvider
from sandgym.providers.quota import Quota

A, B = SandboxSpec(env={"SPEC": "a"}), SandboxSpec(env={"SPEC": "b"})


class CountingProvider(LocalProvider):
    started = alive = peak = 0
    fails_to_start = fails_to_end = False

    @asynccontextmanager
    async def open(self, spec):
        if self.fails_to_start:
            raise ProviderError("no capacity")
        self.started += 1
        self.alive += 1
        self.peak = max(self.peak, self.alive)
        try:
            async with super().open(spec) as sandbox:
                yield sandbox
        finally:
            self.alive -= 1
        if self.fails_to_end:
            raise ProviderError("lost")


@pytest.fixture
async def setup():
    inner, quota = CountingProvider(), Quota(3)
    prestarting = PrestartingProvider(inner, quota)

    async def play(spec):
        async with quota.slot(), prestarting.open(spec) as sandbox:
            return (await sandbox.exec("echo $SPEC $(ls); touch used; sleep 0.05")).output

    yield inner, prestarting, play
    await prestarting.close()
    assert inner.alive == 0
    await inner.close()


async def test_each_serves_one_episode_of_its_own_spec(setup):
    inner, prestarting, play = setup
    prestarting.prestart([A, B])
    await asyncio.sleep(0.3)
    assert inner.started == 2
    assert [await play(B), await play(A)] == ["b\n", "a\n"] and inner.started == 2
    assert await play(A) == "a\n" and inner.started == 3


async def test_they_stay_within_the_cap_and_make_room_for_other_specs(setup):
    inner, prestarting, play = setup
    prestarting.prestart([A] * 9)
    await asyncio.sleep(0.3)
    assert inner.alive == 3
    assert await asyncio.gather(*(play(B) for _ in range(5))) == ["b\n"] * 5
    assert inner.peak == 3


async def test_a_failed_start_costs_nothing_and_a_failed_end_is_the_episodes(setup):
    inner, prestarting, play = setup
    inner.fails_to_start = True
    prestarting.prestart([A])
    await asyncio.sleep(0.3)
    inner.fails_to_start = False
    assert await play(A) == "a\n"
    inner.fails_to_end = True
    prestarting.prestart([A])
    with pytest.raises(ProviderError, match="lost"):
        await play(A)


@pytest.mark.parametrize("is_on", [True, False])
def test_in_training_the_next_steps_sandboxes_are_up_when_the_update_ends(tiny_folder, monkeypatch, is_on):
    provider = CountingProvider()
    monkeypatch.setattr(router, "build_provider", lambda *_: provider)
    alive_after_update = []
    real_sync = TrainingLoop._sync_weights

    async def sync_weights(loop):
        alive_after_update.append(provider.alive)
        await real_sync(loop)

    monkeypatch.setattr(TrainingLoop, "_sync_weights", sync_weights)
    settings = {"steps": 2, "groups_per_step": 2, "group_size": 4, "max_refills": 0, "prestart_sandboxes": is_on}
    run = sandgym.train(tiny_config(tiny_folder) | settings)
    assert alive_after_update == [8 * is_on, 0] and provider.alive == 0
    assert provider.started <= len(list(run.episodes())) + 1  # and the trial sandbox
