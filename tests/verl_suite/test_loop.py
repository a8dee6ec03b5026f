"""The agent loop in verl's own worker class, with a scripted server and no Ray."""

import asyncio
import shlex
import socket
from pathlib import Path
from uuid import uuid4

import pytest
from agent_program import CLIENT
from helpers import SMOL, block, cli, scripted_policy, write_task

from sandgym import ConfigError
from sandgym.api import train_policy
from sandgym.integrations.verl.overrides import validate
from sandgym.integrations.verl.shared_dir import SharedDir
from sandgym.loops.config import load_config
from sandgym.loops.reporting.callbacks import Callback
from sandgym.loops.rollout.pool import RolloutPool

pytestmark = pytest.mark.verl


class Server:
    """Each episode gets `replies` in turn. Of those that call, the first `failures` fail."""

    def __init__(self, tokenizer, replies, failures=0):
        self.replies = [[*tokenizer.encode(reply), tokenizer.eos_token_id] for reply in replies]
        self.calls, self.failures = {}, failures

    async def generate(self, request_id, prompt_ids, sampling_params):
        from verl.workers.rollout.replica import TokenOutput

        calls = self.calls.setdefault(request_id, [])
        ids = self.replies[len(calls)][: sampling_params["max_tokens"]]
        calls.append(prompt_ids)
        stop = "aborted" if list(self.calls).index(request_id) < self.failures else "completed"
        versions = {"min_global_steps": 0}
        return TokenOutput(token_ids=ids, log_probs=[-0.5] * len(ids), stop_reason=stop, extra_fields=versions)


@pytest.fixture
def config(config):
    return config | {"model": SMOL, "limits": {"context": 2048}, "retries": 0, "max_refills": 0}


@pytest.fixture(autouse=True)
def fresh_counts():
    import chores

    chores.graded.clear()


async def worker_of(config, server):
    """A function from a row's number to what verl gets for each episode of its group."""
    from pyarrow import parquet
    from verl.experimental.agent_loop import AgentLoopWorker

    class Dry(Callback):
        def on_command(self, argv):
            self.overrides = argv[3:]

    class Worker(AgentLoopWorker):
        async def _agent_loop_postprocess(self, output, *_, **__):
            return output

    await train_policy(load_config(config, {}), Path("run"), dry := Dry(), dry_run=True)
    worker, rows = Worker(validate(dry.overrides), server), parquet.read_table("run/verl/train.parquet").to_pylist()
    trace = {"step": 1, "sample_index": 0, "rollout_n": 0, "validate": False}

    async def group(number, **changes):
        columns = rows[number] | {"uid": uuid4().hex, "global_steps": 1}
        columns["extra_info"] |= changes
        calls = [worker._run_agent_loop({"temperature": 1}, trace, session_id=n, **columns) for n in range(4)]
        return await asyncio.gather(*calls, return_exceptions=True)

    return group


def rewards(group):
    return [None if isinstance(rows, Exception) else rows[-1].reward_score for rows in group]


async def test_a_scripted_episode_has_the_same_tokens_as_under_the_embedded_loop(config, tokenizer, tmp_path):
    replies = [block("echo 'é <|im_end|>'"), "no command", block("touch done; ls")]
    config |= {"tasks": write_task(tmp_path / "t"), "agent": "bash", "limits": {"turns": 3, "context": 2048}}
    [output], *_ = await (await worker_of(config, Server(tokenizer, replies)))(0)

    embedded = load_config(config, {"trainer": "embedded"})
    async with RolloutPool(embedded) as rollouts:
        [task] = (await rollouts.prepare_training()).held_out.values()
        jobs = rollouts.make_jobs(task, "train", 0, 1, scripted_policy(tokenizer, replies))
        [episode] = await rollouts.run(jobs)
    [row], start = episode.trajectory.rows(), len(output.prompt_ids)
    assert (*output.prompt_ids, *output.response_ids) == row.ids
    assert tuple(start + n for n, sampled in enumerate(output.response_mask) if sampled) == row.positions
    assert output.response_logprobs == [-0.5 * sampled for sampled in output.response_mask]
    assert 0 in output.response_mask and output.response_mask[-1] == 1  # though `ls` printed something last
    assert (output.reward_score, output.num_turns, output.extra_fields["max_global_steps"]) == (1, 3, 0)


async def test_an_external_program_trains_through_the_gateway(config, tokenizer):
    program = f"{CLIENT}ask('a', ask('a'), 'b'); open('worked', 'w')"
    config["agent"] = {"name": "external", "command": 'python3 -c "$PROGRAM"', "env": {"PROGRAM": program}}
    group = await (await worker_of(config, Server(tokenizer, ["one", "two"])))(0)
    assert sorted(rewards(group)) == [0, 0, 1, 1] and {sum(row.response_mask) for [row] in group} == {4}


async def test_rows_keep_within_verls_lengths(config, tokenizer):
    config["trainer"]["overrides"] = ["data.max_response_length=70"]
    for [output] in await (await worker_of(config, Server(tokenizer, ["word " * 99] * 2)))(0):
        assert len(output.prompt_ids) + len(output.response_ids) == 70


async def test_a_rewritten_history_gives_a_row_each(config, tokenizer):
    group = await (await worker_of(config | {"agent": "chores:Forgetter"}, Server(tokenizer, ["one", "two"])))(0)
    assert {tuple(tokenizer.decode(row.response_ids[:-1]) for row in rows) for rows in group} == {("one", "two")}
    assert sorted(rewards(group)) == [0, 0, 1, 1]


@pytest.mark.parametrize("change", [{"algorithm": "ppo"}, {"loss": {"advantage": "rloo"}}])
async def test_a_rewritten_history_ends_any_run_but_grpo(config, tokenizer, change):
    play = await worker_of(config | change | {"agent": "chores:Forgetter"}, Server(tokenizer, ["one", "two"]))
    assert await play(0) == [[]] * 4 and "rewrote its history" in SharedDir(Path("run")).failure()


@pytest.mark.parametrize(("algorithm", "handed"), [("grpo", 0), ("ppo", 1)])
async def test_a_lone_survivor_has_no_advantage_but_over_a_critic(config, tokenizer, algorithm, handed):
    play = await worker_of(config | {"algorithm": algorithm}, Server(tokenizer, ["a", "b"], failures=3))
    assert [reward for reward in rewards(await play(0)) if reward is not None] == [handed]


async def test_groups_with_zero_advantage_are_replaced_up_to_max_refills(config, tokenizer, tmp_path):
    config |= {"tasks": write_task(tmp_path / "t"), "max_refills": 2}
    play = await worker_of(config, Server(tokenizer, ["a", "b"]))
    assert [rewards(await play(number)) for number in range(3)] == [[None] * 4, [None] * 4, [0] * 4]


async def test_reward_functions_reach_verl(config, tokenizer):
    config["rewards"] = [
        {"name": "reward_functions:Constant", "value": 10},
        {"name": "reward_functions:rank", "group": True, "weight": 100},
    ]
    scores = rewards(await (await worker_of(config, Server(tokenizer, ["a", "b"])))(0))
    assert sorted(score % 100 for score in scores) == [10, 10, 11, 11]
    assert sorted(score // 100 for score in scores) == [0, 1, 2, 3]


async def test_a_group_that_only_reward_functions_tell_apart_gets_no_advantage(config, tokenizer, tmp_path):
    config |= {"tasks": write_task(tmp_path / "t"), "rewards": ["reward_functions:member"], "max_refills": 1}
    play = await worker_of(config, Server(tokenizer, ["a", "b"]))
    assert [rewards(await play(number)) for number in range(2)] == [[None] * 4, [0] * 4]


async def test_a_missing_task_ends_the_run_and_names_the_node(config, tokenizer):
    play = await worker_of(config, Server(tokenizer, ["a", "b"]))
    assert await play(0, task="gone") == await play(1) == [[]] * 4
    assert f"{socket.gethostname()}: there is no task 'gone'" in SharedDir(Path("run")).failure()


async def test_endless_aborts_end_the_run(config, tokenizer):
    play = await worker_of(config | {"max_aborts": 6}, Server(tokenizer, ["a"], failures=99))
    assert (rewards(await play(0)), await play(1)) == ([None] * 4, [[]] * 4)
    assert "in a row aborted" in SharedDir(Path("run")).failure()


@pytest.mark.parametrize(
    "override",
    [
        "actor_rollout_ref.actor.clip_ration=1",
        "algorithm.adv_estimator=gpro",
        "actor_rollout_ref.actor.policy_loss.loss_mode=none",
        "actor_rollout_ref.actor.ppo_mini_batch_size=3",
        "trainer.logger=[wandb]",
    ],
)
async def test_overrides_that_verl_would_fail_on_are_refused_first(config, override):
    config["trainer"]["overrides"] = [override]
    with pytest.raises(ConfigError, match="verl refuses them"):
        await worker_of(config, None)
    assert not Path("run").exists()


def test_the_preset_passes_verls_checks_and_settings_arrive_as_meant():
    rho, out = "rho={correction: mask, level: sequence}", 'a "run", é=1'
    done = cli("train", "verl-8gpu", "--dry-run", "--out", out, "steps=2", "loss.kl=0.1", rho)
    assert done.returncode == 0 and "not checked" not in done.stderr, done.stderr
    verl = validate(shlex.split(done.stdout.replace("\\\n", ""))[3:])
    assert (verl.trainer.n_gpus_per_node, verl.actor_rollout_ref.actor.use_kl_loss) == (8, True)
    assert verl.algorithm.rollout_correction.rollout_is_threshold == "0.5_2.0"
    assert Path(verl.data.train_files) == Path(out, "verl/train.parquet").resolve()
