"""Step rewards and turn scores reach the replies that earned them."""

import os
import random
from dataclasses import replace

import pytest
import torch
from batches import make_episode
from helpers import block, make_step, play, scripted_policy
from letters import tiny_config
from tiny import tiny_model

import sandgym
from sandgym import BashAgent, Message, Step, Task, Turn
from sandgym.records import Group
from sandgym.trainer.batch import Batch
from sandgym.trainer.config import TrainConfig

MODEL = tiny_model()


def make_replies(count, reward):
    return make_episode(MODEL, reward, [(3,), (5,)] * count)


def stepped(*step_rewards, played=None, bonus=0.0):
    """An episode with one reply in each step that it played."""
    played = played or len(step_rewards)
    mean = sum(step_rewards) / len(step_rewards)
    episode = make_replies(played, mean)
    return replace(episode, reward=mean + bonus, step_rewards=step_rewards, step_starts=tuple(range(0, 2 * played, 2)))


def scored(task_reward, *turn_scores):
    turns = tuple(Turn("ls", "", 0, reply=2 * nth + 1) for nth in range(len(turn_scores)))
    episode = make_replies(len(turns), task_reward)
    return replace(episode, reward=task_reward + sum(turn_scores), turns=turns, turn_rewards=turn_scores)


def advantages(*episodes, drop_groups_by="task_reward", **loss):
    """Each trained token's, in order."""
    grpo = TrainConfig(loss={"advantage": "dr_grpo", **loss}, drop_groups_by=drop_groups_by).make_algorithm()
    selected = grpo.select_episodes(Group(episodes))
    return pytest.approx(Batch(grpo.assign_advantages(selected), torch.device("cpu")).tokens.advantages.tolist())


def test_steps_are_compared_one_by_one_even_where_their_sums_are_equal():
    assert advantages(stepped(1, 0), stepped(0, 1), credit="step") == [0.5, -0.5, -0.5, 0.5]
    assert advantages(stepped(1, 0), stepped(0, 1)) == []


def test_a_discount_credits_a_step_with_the_later_ones():
    assert advantages(stepped(1, 1), stepped(1, 0), credit="step") == [0, 0.5, 0, -0.5]
    assert advantages(stepped(1, 1), stepped(1, 0), credit="step", credit_discount=0.5) == [0.25, 0.5, -0.25, -0.5]


def test_a_step_is_compared_among_those_that_played_it_and_breaking_the_next_one_costs():
    ended_early = stepped(0)
    broke_the_next = stepped(1, 0, played=1)
    found = advantages(stepped(1, 1), stepped(1, 0), ended_early, broke_the_next, credit="step")
    assert found == [0.5, 0.5, 0.5, -0.5, -0.5, -0.5]


def test_an_episodes_score_reorders_only_steps_whose_rewards_differ():
    group = stepped(1, 1, bonus=-0.2), stepped(1, 0)
    assert advantages(*group, credit="step") == [0, 0.4, 0, -0.4]
    assert advantages(*group, credit="step", drop_groups_by="reward") == [-0.1, 0.4, 0.1, -0.4]


def test_a_turns_score_goes_to_its_own_reply():
    assert advantages(scored(1, 0, -0.2), scored(0, 0, 0)) == [0.5, 0.4, -0.5, -0.4]
    assert advantages(scored(1, 0, -0.2), scored(1, 0)) == []
    assert advantages(scored(1, 0, -0.2), scored(1, 0), drop_groups_by="reward") == [0, -0.1, 0]


def test_rounding_in_turn_scores_is_not_scaled_up_to_an_advantage():
    found = advantages(scored(1, 0.1, 0.2), scored(1, 0.3, 0.0), drop_groups_by="reward", advantage="grpo")
    assert found == [-0.1, 0.1, 0.1, -0.1]


async def test_an_episode_records_where_each_step_begins(tokenizer):
    policy = scripted_policy(tokenizer, [block("ls"), block("submit"), block("touch done"), block("submit")])
    episode = await play(Task(id="t", steps=(make_step(), make_step())), BashAgent(), policy)
    assert episode.step_rewards == (0, 1) and episode.step_starts == (0, 4)


def test_a_reward_function_scores_turns_with_a_list():
    def failures(episode):
        return {"failed": [-bool(turn.exit_code) for turn in episode.turns], "flat": 1}

    agent = {"name": "script", "commands": ["false", "true", "false"]}
    [episode] = sandgym.run("hello", agent=agent, rewards={"name": failures, "weight": 0.1}, out="o")
    assert episode.turn_rewards == (-0.1, 0, -0.1) and episode.reward == pytest.approx(-0.1)
    assert episode.named_rewards == {"failed": -2, "flat": 1}
    assert next(sandgym.RunFolder.open("o").episodes()) == episode

    [episode] = sandgym.run("hello", agent=agent, rewards=lambda episode: [1], retries=0)
    assert episode.outcome == "aborted" and "each of the 3 turns" in episode.reason


class StepSpeaker:
    async def run(self, env, chat):
        reply = await chat.complete([Message("user", env.instruction)])
        await env.sandbox.upload({"said": reply.text}, ".")


def count_episodes_to_learn(tiny_folder, credit, seed):
    """Train until 80% of the last three batches pass the first step, which wants a letter. The second is a coin."""
    coin = random.Random(seed)

    async def said_a_letter(shell):
        return (await shell.download("said")).isalpha()

    async def toss(shell):
        return coin.random() < 0.5

    def stop_when_learned(metrics, run):
        recent = [episode.step_rewards[0] for episode in run.folder.episodes() if episode.step >= metrics["step"] - 3]
        if len(recent) == 24 and sum(recent) >= 0.8 * 24:
            raise sandgym.StopTraining

    steps = Step(instruction="Say a letter.", grader=said_a_letter), Step(instruction="0123456789", grader=toss)
    settings = {"tasks": [Task(steps=steps)], "agent": StepSpeaker, "loss": {"credit": credit}, "seed": seed}
    settings |= {"steps": 60, "group_size": 8, "eval": {"enabled": False}, "checkpoint_every": 0, "concurrency": 1}
    run = sandgym.train(tiny_config(tiny_folder, **settings), callbacks=stop_when_learned)
    return sum(line.get("episodes", 0) for line in run.metrics())


@pytest.mark.slow
def test_step_credit_learns_an_easy_step_beside_a_noisy_one_in_fewer_episodes(tiny_folder):
    seeds = range(int(os.environ.get("CREDIT_SEEDS", 3)))
    counts = {by: [count_episodes_to_learn(tiny_folder, by, seed) for seed in seeds] for by in ("step", "episode")}
    print(counts)
    assert sum(counts["step"]) < sum(counts["episode"])
