"""Harbor's terminus-2, which runs on the host, through the gateway."""

import json

import pytest
from exact_tokens import assert_exact
from helpers import REWARD, make_task, play, scripted_policy, write_task
from tiny import tiny_model

import sandgym

pytestmark = pytest.mark.harbor


@pytest.fixture(scope="module")
def model_folder(tokenizer, tmp_path_factory):
    """A random model, with a real tokenizer and enough context for the agent's prompts."""
    model_config = {
        "vocab_size": len(tokenizer),
        "eos_token_id": tokenizer.eos_token_id,
        "max_position_embeddings": 8192,
    }
    folder = tmp_path_factory.mktemp("model")
    tiny_model(**model_config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


async def test_terminus_solves_a_task_as_one_row(tokenizer):
    from sandgym.harbor.agents import Terminus2

    typing = {"analysis": "", "plan": "", "commands": [{"keystrokes": "touch done\n", "duration": 1}]}
    replies = [json.dumps(typing), *[json.dumps(typing | {"commands": [], "task_complete": True})] * 2]
    policy = scripted_policy(tokenizer, replies)
    episode = await play(make_task(), Terminus2(), policy)
    assert (episode.outcome, episode.reward, len(episode.trajectory.rows())) == ("ok", 1, 1), episode.reason
    assert_exact(policy, episode.trajectory)


def test_terminus_trains(model_folder, tmp_path):
    config = {
        "model": model_folder,
        "tasks": write_task(tmp_path / "t", test=f"echo 0.5 >{REWARD}"),
        "agent": "terminus-2",
        "dtype": "float32",
    }
    config |= {"algorithm": "ppo", "steps": 1, "groups_per_step": 1, "group_size": 2}
    *_, line = sandgym.train(config, limits={"turns": 2, "tokens_per_turn": 8}).metrics()
    assert (line["trained_tokens"], line["aborted"]) == (32, 0) and line["logprob_gap"] < 1e-3 and line["grad_norm"] > 0
