"""An episode's transcript as the page draws it."""

from dataclasses import asdict
from typing import Any

from sandgym.policy.rendering.reasoning import split_reasoning
from sandgym.records import Episode
from sandgym.runs.transcript import build_transcript


def list_entries(episode: Episode) -> list[dict[str, Any]]:
    """List the transcript's entries, with each reply's `reasoning` apart from its `text`.

    An agent program runs its own commands, so their results are only in the next prompt: a reply's `input`.
    """
    segments = episode.trajectory.segments
    answered = {turn.reply for turn in episode.turns if turn.observation or turn.exit_code is not None}
    entries = []
    for entry in build_transcript(episode):
        fields = asdict(entry)
        parent = segments[entry.number].parent if entry.kind == "reply" else None
        if parent is not None:
            prompt = segments[parent]
            fields["reasoning"], fields["text"] = split_reasoning(entry.text, prompt.text)
            if prompt.parent is not None and prompt.parent not in answered:
                fields["input"] = "\n\n".join(message.content for message in prompt.messages)
        entries.append(fields)
    return entries
