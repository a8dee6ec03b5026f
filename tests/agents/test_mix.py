"""Several agents in one run, and the warning about broken prefixes."""

from collections import Counter

import pytest
from helpers import make_task, play, scripted_policy

import sandgym
from sandgym.loops.reporting.prefix_monitor import PrefixMonitor


def test_each_group_uses_one_agent_and_each_agent_is_reported():
    episodes = sandgym.run("starter", agent=["oracle", "nop", {"name": "nop"}], count=3, per_task=2, out="o")
    pairs = {(episode.group, episode.agent) for episode in episodes}
    assert len(pairs) == len(dict(pairs)) and Counter(dict(pairs).values()) == {"nop": 1, "nop#3": 1, "oracle": 1}
    [metrics] = sandgym.RunFolder.open("o").metrics()
    assert metrics["agent_success"] == {"nop": 0, "nop#3": 0, "oracle": 1}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"agent": []}, "at least one"),
        ({"agent": ["bash", 3]}, "agent"),
        ({"agent": ["bash", "nop"]}, "'nop' uses no model"),
        ({"agent": ["bash", "tools"], "sft_steps": 1}, "cannot warm up"),
    ],
)
def test_a_list_that_cannot_train_is_refused(settings, message):
    with pytest.raises(sandgym.ConfigError, match=message):
        sandgym.train({"tasks": "hello", "model": "no/such-model", **settings})


@pytest.mark.parametrize("changes_prompt", [True, False])
async def test_an_agent_that_breaks_the_prefix_on_most_turns_gets_one_warning(tokenizer, caplog, changes_prompt):
    class Agent:
        async def run(self, env, chat):
            history = [sandgym.Message("user", "Go.")]
            for turn in range(12):
                reply = await chat.complete([sandgym.Message("system", f"It is {turn * changes_prompt}."), *history])
                history += [reply.message, sandgym.Message("user", env.note("More.").observation)]

    episode = await play(make_task(), Agent(), scripted_policy(tokenizer, ["Yes."] * 12))
    monitor = PrefixMonitor()
    for _ in range(4):
        monitor.on_episode(episode)
    assert caplog.text.count("broke the prefix on 22 of 22 turns") == changes_prompt
