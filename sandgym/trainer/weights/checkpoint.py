"""A learner's tensors as files: safetensors, and never a pickle."""

import random
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from sandgym.errors import ConfigError, shorten_error
from sandgym.trainer.weights.model import PolicyModel, ValueHead
from sandgym.utils.malloc import release_freed_memory

MASTER = "master"  # in the optimizer's file, beside the keys of AdamW's state


@dataclass(frozen=True)
class TrainState:
    """All that training changes. `parameters` are those of `optimizer`, by the names that they are stored under."""

    model: PolicyModel
    critic: ValueHead | None
    parameters: dict[str, torch.nn.Parameter]
    optimizer: torch.optim.Optimizer


def save_state(state: TrainState, folder: Path, *, merge_adapter: bool) -> None:
    """Write a model for `from_pretrained` at the top of `folder`, and the rest in subfolders.

    At the top, vLLM would take the rest for weights. Under LoRA, that model is only the adapter, which names its base,
    unless `merge_adapter` is set.
    """
    ranks = state.model.ranks
    moments = {
        f"{name}/{key}": value
        for name, parameter in state.parameters.items()
        for key, value in state.optimizer.state.get(parameter, {}).items()
    }
    moments |= {f"{name}/{MASTER}": value for name, value in state.model.masters.state_dict().items()}
    moments = ranks.gather_on_first(moments.items())
    generators = {"torch": torch.get_rng_state(), "python": torch.tensor(random.getstate()[1])}
    try:
        if state.model.adapters and not merge_adapter:
            state.model.save_adapter(folder)
        else:
            state.model.save(folder)
        if state.model.adapters:
            state.model.save_adapter(folder / "adapter")
        if ranks.is_first:
            (folder / "state").mkdir()
            if state.critic:
                save_file(state.critic.state_dict(), folder / "state/critic.safetensors")
            save_file(moments, folder / "state/optimizer.safetensors")
            save_file(generators, folder / "state/random.safetensors")
    except SafetensorError as error:
        raise OSError(str(error)) from error
    if state.model.module.device.type != "cpu":
        release_freed_memory()


def load_state(state: TrainState, folder: Path, parts: Collection[str]) -> None:
    """Read `parts` of a checkpoint into `state`. Raises ConfigError if one does not fit."""
    loaders = {"policy": _load_policy, "critic": _load_critic, "optimizer": _load_optimizer, "random": _load_random}
    for part, load in loaders.items():
        if part not in parts:
            continue
        try:
            load(state, folder)
        except (OSError, RuntimeError, SafetensorError) as error:
            reason = shorten_error(error)
            raise ConfigError(f"the checkpoint's {part} does not fit this run: {reason}") from error


def _load_policy(state: TrainState, folder: Path) -> None:
    if not state.model.adapters:
        state.model.load(folder)
    elif (folder / "adapter").is_dir():
        state.model.load_adapter(folder / "adapter")
    else:
        raise RuntimeError("it has no LoRA adapter; to train one on top of it, give it as `model`")


def _load_critic(state: TrainState, folder: Path) -> None:
    if not state.critic:
        raise RuntimeError("only algorithm=ppo has one")
    state.critic.load_state_dict(load_file(folder / "state/critic.safetensors"))


def _load_optimizer(state: TrainState, folder: Path) -> None:
    for label, value in load_file(folder / "state/optimizer.safetensors").items():
        name, _, key = label.rpartition("/")
        if name.startswith("critic.") and not state.critic:
            continue
        parameter = state.parameters.get(name)
        if parameter is None or value.shape not in ((), parameter.shape):
            raise RuntimeError(f"it has moments for {name}, which is not trained here in that shape")
        if key == MASTER:
            state.model.masters.restore(name, value)
        else:
            state.optimizer.state[parameter][key] = state.model.ranks.split_like(value, parameter)


def _load_random(_: TrainState, folder: Path) -> None:
    """Restore the global generators, for plug-ins. sandgym derives all its own randomness from the seed."""
    generators = load_file(folder / "state/random.safetensors")
    torch.set_rng_state(generators["torch"].clone())
    random.setstate((3, tuple(generators["python"].tolist()), None))
