"""Exporting episodes in ATIF, Harbor's Agent Trajectory Interchange Format."""

import json
from collections.abc import Callable, Iterable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import quote

from sandgym.records import Episode, Trajectory, Turn
from sandgym.runs.transcript import TranscriptEntry, build_transcript

AtifStep = dict[str, Any]

# The fields of an episode that ATIF has no place for, but under `extra`.
EXTRA_FIELDS = (
    "task",
    "outcome",
    "reason",
    "reward",
    "task_reward",
    "step_rewards",
    "attempt_rewards",
    "named_rewards",
    "reward_reasons",
    "tampering",
    "refused_hosts",
    "grader_output",
)


def write_atif(read_episodes: Callable[[], Iterable[Episode]], out: Path, config: Mapping[str, Any]) -> int:
    """Write a file for each episode into the new folder `out`, and return how many."""
    out.mkdir()
    agent = {"name": f"sandgym/{config['agent']['name']}", "version": version("sandgym"), "model_name": config["model"]}
    count = 0
    for episode in read_episodes():
        path = out / f"{quote(episode.id, safe='')}.json"
        path.write_text(json.dumps(_to_atif(episode, agent), indent=1) + "\n")
        count += 1
    return count


def _to_atif(episode: Episode, agent: Mapping[str, Any]) -> dict[str, Any]:
    segments = episode.trajectory.segments
    tools = segments[0].tools if segments else ()
    steps = _build_steps(episode)
    name_in_mix = {"name": f"sandgym/{episode.agent}"} if episode.agent else {}
    return {
        "schema_version": "ATIF-v1.8",
        "session_id": episode.id,
        "agent": {**agent, **name_in_mix, "tool_definitions": tools or None},
        "steps": [{"step_id": number, **step} for number, step in enumerate(steps, 1)],
        "final_metrics": {"total_completion_tokens": episode.trajectory.sampled_tokens, "total_steps": len(steps)},
        "extra": {name: getattr(episode, name) for name in EXTRA_FIELDS},
    }


def _build_steps(episode: Episode) -> list[AtifStep]:
    """Convert an episode's transcript to steps. One agent step holds a reply, its commands and their results."""
    has_replies = bool(episode.trajectory.segments)
    steps: list[AtifStep] = []
    for entry in build_transcript(episode):
        if entry.kind == "task":
            steps.append({"source": "user", "message": entry.text})
        elif entry.kind in ("attempt", "prompt"):
            steps.append({"source": "system", "message": entry.text})
        elif entry.kind == "reply":
            steps.append(_build_reply_step(episode.trajectory, entry))
        elif entry.kind in ("action", "observation"):
            in_agent_step = bool(steps) and steps[-1]["source"] == "agent"
            is_scripted_action = entry.kind == "action" and not has_replies
            if not in_agent_step or is_scripted_action:
                steps.append({"source": "agent", "message": ""})
            _add_turn_entry(steps[-1], entry, episode.turns[entry.number])
    return steps


def _build_reply_step(trajectory: Trajectory, reply: TranscriptEntry) -> AtifStep:
    step: AtifStep = {"source": "agent", "message": reply.text}
    segment = trajectory.segments[reply.number]
    if segment.ids:
        step["metrics"] = {
            "prompt_tokens": len(trajectory.ids(segment.parent)),
            "completion_tokens": len(segment.ids),
            "completion_token_ids": segment.ids,
            "logprobs": segment.logprobs,
        }
    elif usage := segment.usage:
        step["metrics"] = {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "cached_tokens": usage.cached_tokens,
        }
    return step


def _add_turn_entry(step: AtifStep, entry: TranscriptEntry, turn: Turn) -> None:
    """Add a turn's action to `step` as a tool call if it ran as a command, or its observation as a result."""
    ran_command = turn.exit_code is not None
    call_id = f"turn_{entry.number + 1}" if ran_command else None
    if entry.kind == "observation":
        result = {"source_call_id": call_id, "content": entry.text, "extra": {"exit_code": turn.exit_code}}
        step.setdefault("observation", {"results": []})["results"].append(result)
    elif ran_command:
        call = {"tool_call_id": call_id, "function_name": "shell", "arguments": {"command": entry.text}}
        step.setdefault("tool_calls", []).append(call)
