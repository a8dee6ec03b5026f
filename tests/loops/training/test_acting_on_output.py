"""Learning a task that no policy can pass more than half of without reading what a command printed."""

import pytest
from helpers import make_step
from letters import tiny_config

import sandgym
from sandgym import Message, Task

SIGNS = "a" * 24, "1" * 24


@sandgym.family
def signs(draw):
    """The file `sign` says which of two kinds of token to answer with. A random model gives each half the time."""
    wants_ascii = draw.index % 2

    async def grade(shell):
        return (await shell.download("said")).isascii() == wants_ascii

    return Task(steps=(make_step(grade),), files={"sign": SIGNS[wants_ascii], "salt": str(draw.rng.random())})


class SignReader:
    """The first reply is followed by a command, and the second, which is graded, by nothing."""

    async def run(self, env, chat):
        messages = [Message("system", "Go."), Message("user", "Look.")]
        first = await chat.complete(messages)
        turn = await env.step("cat sign")
        second = await chat.complete([*messages, first.message, Message("user", turn.observation)])
        await env.sandbox.upload({"said": second.text}, ".")


@pytest.mark.slow
@pytest.mark.parametrize("shuffle_rewards", [False, True], ids=["true rewards", "shuffled rewards"])
def test_the_policy_learns_to_act_on_a_commands_output_and_only_from_true_rewards(tiny_folder, shuffle_rewards):
    settings = {"steps": 16, "groups_per_step": 2, "eval": {"count": 60}, "eval_every": 0, "record_diffs": False}
    config = tiny_config(tiny_folder, tasks=signs, agent=SignReader, shuffle_rewards=shuffle_rewards, **settings)
    lines = sandgym.train(config).metrics()
    assert lines[0]["eval_success"] < 0.7
    assert lines[-1]["eval_success"] < 0.75 if shuffle_rewards else lines[-1]["eval_success"] > 0.85
