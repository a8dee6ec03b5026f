"""Decodes single tokens for display, with a tokenizer that is already on this machine."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from sandgym.records import Trajectory
from sandgym.runs import checkpoints


def find_tokenizer(run: Path, model: str) -> Any:
    """Load a tokenizer from the run's checkpoints, the model's folder or the Hugging Face cache, or return None."""
    from huggingface_hub import try_to_load_from_cache
    from tokenizers import Tokenizer

    files: list[Any] = [folder / "tokenizer.json" for folder in checkpoints.list_checkpoints(run / "checkpoints")]
    if model:
        files.append(Path(model).expanduser() / "tokenizer.json")
        with suppress(ValueError):  # it is not a valid model name
            files.append(try_to_load_from_cache(model, "tokenizer.json"))
    for file in files:
        with suppress(Exception):  # tokenizers raises no narrower type
            return Tokenizer.from_file(str(file))
    return None


def describe_segments(tokenizer: Any, trajectory: Trajectory) -> list[dict[str, Any]]:
    """Return each segment's tokens, with the text of each as its `pieces`."""
    return [
        {
            "parent": segment.parent,
            "ids": segment.ids,
            "pieces": _decode_tokens(tokenizer, segment.ids),
            "logprobs": segment.logprobs,
            "versions": segment.versions,
        }
        for segment in trajectory.segments
    ]


def _decode_tokens(tokenizer: Any, ids: Sequence[int]) -> list[str]:
    """Return each token's text, or with no tokenizer its id. A character that spans tokens goes with the last one."""
    if tokenizer is None:
        return [f"{token} " for token in ids]
    from tokenizers.decoders import DecodeStream

    stream = DecodeStream(skip_special_tokens=False)
    return [stream.step(tokenizer, token) or "" for token in ids]
