"""Writers that convert a run's episodes to other tools' formats. Each returns how many records it wrote."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from sandgym.agents.code_blocks import format_code_block
from sandgym.policy.rendering.openai_format import to_openai_message
from sandgym.records import Episode, Message, Row, ToolSpec
from sandgym.runs.atif import write_atif
from sandgym.runs.transcript import build_transcript

EpisodeReader = Callable[[], Iterable[Episode]]
"""Reads the episodes from the start on each call, so that no format needs them all in memory."""
TrlMessage = dict[str, Any]


def write_sft(read_episodes: EpisodeReader, out: Path, config: Mapping[str, Any]) -> int:
    """Write each conversation of each solved episode as a line for TRL's SFTTrainer."""
    records = (
        {"messages": messages, **_tools_column(tools)}
        for episode in read_episodes()
        if episode.solved
        for messages, tools in _trl_conversations(episode)
    )
    return _write_jsonl(out, records)


def write_dpo(read_episodes: EpisodeReader, out: Path, config: Mapping[str, Any]) -> int:
    """Write each group's best and worst episodes as a preference pair for TRL's DPOTrainer."""
    paired_ids = _pick_best_and_worst(read_episodes())

    def make_pairs() -> Iterator[dict[str, Any]]:
        unpaired: dict[str, Episode] = {}  # by group
        for episode in read_episodes():
            if episode.id not in paired_ids:
                continue
            if episode.group not in unpaired:
                unpaired[episode.group] = episode
                continue
            members = [episode, unpaired.pop(episode.group)]
            better, worse = sorted(members, key=_rank_key, reverse=True)
            pair = _make_preference_pair(better, worse)
            if pair:
                yield pair

    return _write_jsonl(out, make_pairs())


def _pick_best_and_worst(episodes: Iterable[Episode]) -> set[str]:
    """Return the ids of the best and the worst single-conversation episode of each group whose task rewards differ."""
    groups: defaultdict[str, list[tuple[float, float, str]]] = defaultdict(list)
    for episode in episodes:
        if episode.reward is not None and len(_trl_conversations(episode)) == 1:
            groups[episode.group].append((*_rank_key(episode), episode.id))
    ids = set()
    for members in groups.values():
        best_reward, _, best_id = max(members)
        worst_reward, _, worst_id = min(members)
        if best_reward > worst_reward:
            ids |= {best_id, worst_id}
    return ids


def _rank_key(episode: Episode) -> tuple[float, float]:
    """Order episodes by the task's reward. Reward functions only break ties."""
    return episode.task_reward or 0.0, episode.reward or 0.0


def _make_preference_pair(better: Episode, worse: Episode) -> dict[str, Any] | None:
    """Split two conversations at their first difference. Return None unless that is in a reply of the model's."""
    [(chosen, tools)] = _trl_conversations(better)
    [(rejected, _)] = _trl_conversations(worse)
    for split, (chosen_message, rejected_message) in enumerate(zip(chosen, rejected, strict=False)):
        if chosen_message == rejected_message:
            continue
        if not chosen_message["role"] == rejected_message["role"] == "assistant":
            return None  # luck made the difference, and not the model
        pair = {"prompt": chosen[:split], "chosen": chosen[split:], "rejected": rejected[split:]}
        return {**pair, **_tools_column(tools)}
    return None


def _trl_conversations(episode: Episode) -> list[tuple[list[TrlMessage], tuple[ToolSpec, ...]]]:
    """Return the messages and the tools of each of an episode's conversations. Each ends with a reply."""
    conversations = episode.trajectory.conversations()
    ran_commands = any(turn.exit_code is not None for turn in episode.turns)
    if not conversations and ran_commands:
        conversations = [(_commands_to_messages(episode), ())]
    return [([_to_trl_message(message) for message in messages], tools) for messages, tools in conversations]


def _commands_to_messages(episode: Episode) -> list[Message]:
    """Make a conversation in the bash agent's style for an agent that has no model, such as the oracle."""
    messages: list[Message] = []
    for entry in build_transcript(episode):
        if entry.kind == "action":
            messages.append(Message("assistant", format_code_block(entry.text)))
        elif entry.kind in ("task", "observation"):
            text = entry.text or "[no output]"
            if messages and messages[-1].role == "user":
                text = f"{messages.pop().content}\n\n{text}"
            messages.append(Message("user", text))
    return messages[:-1]  # without the last observation


def _to_trl_message(message: Message) -> TrlMessage:
    """Convert to OpenAI's format, but with each tool call's arguments parsed, as TRL expects."""
    converted = to_openai_message(message)
    for call in converted.get("tool_calls", ()):
        with suppress(ValueError):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return converted


def _tools_column(tools: tuple[ToolSpec, ...]) -> dict[str, str]:
    return {"tools": json.dumps(tools)} if tools else {}


def _write_jsonl(out: Path, records: Iterable[dict[str, Any]]) -> int:
    count = 0
    with out.open("w") as file:
        for record in records:
            file.write(json.dumps(record) + "\n")
            count += 1
    return count


def write_numpy(read_episodes: EpisodeReader, out: Path, config: Mapping[str, Any]) -> int:
    """Write the token rows of the graded episodes, end to end, as .npy files that can be memory-mapped.

    `ids`, `mask`, `logprobs` and `versions` are [tokens]. `rewards`, `task_rewards` and `episodes` are [rows], and
    `offsets` is [rows + 1].
    """
    import numpy

    def read_rows() -> Iterator[tuple[Episode, Row]]:
        for episode in read_episodes():
            if episode.reward is not None:
                for row in episode.trajectory.rows():
                    yield episode, row

    lengths = [len(row.ids) for _, row in read_rows()]
    offsets = numpy.cumsum([0, *lengths])
    out.mkdir()

    def create_token_array(name: str, dtype: str) -> Any:
        return numpy.lib.format.open_memmap(out / f"{name}.npy", "w+", dtype, (int(offsets[-1]),))

    ids = create_token_array("ids", "int32")
    mask = create_token_array("mask", "bool")
    logprobs = create_token_array("logprobs", "float32")
    versions = create_token_array("versions", "int32")
    episode_ids = []
    rewards = []
    task_rewards = []
    # Not strict: a live run may have grown since its rows were counted.
    for start, (episode, row) in zip(offsets[:-1], read_rows(), strict=False):
        ids[start : start + len(row.ids)] = row.ids
        sampled_positions = start + numpy.array(row.positions)
        mask[sampled_positions] = True
        logprobs[sampled_positions] = row.logprobs
        versions[sampled_positions] = row.versions
        episode_ids.append(episode.id)
        rewards.append(episode.reward)
        task_rewards.append(episode.task_reward)
    numpy.save(out / "offsets.npy", offsets)
    numpy.save(out / "rewards.npy", numpy.array(rewards, "float32"))
    numpy.save(out / "task_rewards.npy", numpy.array(task_rewards, "float32"))
    numpy.save(out / "episodes.npy", numpy.array(episode_ids, str))
    return len(lengths)


def write_swebench(read_episodes: EpisodeReader, out: Path, config: Mapping[str, Any]) -> int:
    """Write SWE-bench's predictions file, with one patch for each task.

    It is that of the latest policy's first episode that did not abort. Choosing by reward would use the hidden tests.
    """

    def rank(episode: Episode) -> tuple[int, ...]:
        return episode.step, episode.outcome != "aborted", -episode.draw, -int(episode.id.rpartition("-")[2])

    best_ranks: dict[str, tuple[int, ...]] = {}
    patches: dict[str, str | None] = {}
    for episode in read_episodes():
        if episode.task not in best_ranks or rank(episode) > best_ranks[episode.task]:
            best_ranks[episode.task] = rank(episode)
            patches[episode.task] = episode.patch
    model = config.get("model") or "sandgym"
    records = (
        {"instance_id": task.rpartition("/")[2], "model_name_or_path": model, "model_patch": patch}
        for task, patch in sorted(patches.items())
        if patch is not None
    )
    return _write_jsonl(out, records)


WRITERS = {"atif": write_atif, "sft": write_sft, "dpo": write_dpo, "numpy": write_numpy, "swebench": write_swebench}
