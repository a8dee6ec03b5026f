"""Callbacks that send a run's metrics to TensorBoard and to Weights & Biases."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any

from sandgym.errors import ConfigError
from sandgym.loops.config import Config
from sandgym.loops.reporting.callbacks import Callback, CallbackList
from sandgym.loops.reporting.prefix_monitor import PrefixMonitor
from sandgym.loops.reporting.reward_monitor import RewardMonitor
from sandgym.runs.folder import RunFolder, remove_secrets
from sandgym.utils.settings import flatten_keys

log = logging.getLogger(__name__)

LogScalars = Callable[[int, dict[str, float]], None]
"""Sends one step's scalars to a tracker."""


@contextmanager
def _open_tensorboard(folder: RunFolder, config: Config) -> Iterator[LogScalars]:
    from torch.utils.tensorboard import SummaryWriter

    # After a resume, this hides the steps that it undid.
    next_step = max((line["step"] + 1 for line in folder.metrics()), default=None)
    with SummaryWriter(folder.path / "tensorboard", purge_step=next_step) as writer:

        def log_scalars(step: int, scalars: dict[str, float]) -> None:
            for name, value in scalars.items():
                writer.add_scalar(name, value, step)
            writer.flush()

        yield log_scalars


@contextmanager
def _open_wandb(folder: RunFolder, config: Config) -> Iterator[LogScalars]:
    import wandb

    path = folder.path.resolve()
    settings = remove_secrets(config.model_dump(mode="json"))
    run_id = hashlib.sha256(f"{path} {path.stat().st_ino}".encode(errors="replace")).hexdigest()[:16]
    project = os.environ.get("WANDB_PROJECT", "sandgym")
    with wandb.init(project=project, name=path.name, id=run_id, resume="allow", dir=path, config=settings) as run:
        run.define_metric("*", step_metric="step")  # its own counter cannot go back, as a resume does
        yield lambda step, scalars: run.log(scalars | {"step": step})


TRACKERS = {"tensorboard": _open_tensorboard, "wandb": _open_wandb}


class Tracker(Callback):
    """Sends metrics to one of `TRACKERS`. If that fails the run goes on without it, as the run folder has them all."""

    def __init__(self, name: str, config: Config, stack: ExitStack) -> None:
        self._name = name
        self._config = config
        self._stack = stack
        self._log_scalars: LogScalars | None = None

    def on_run_start(self, folder: RunFolder) -> None:
        with self._disabling_on_error():
            self._log_scalars = self._stack.enter_context(TRACKERS[self._name](folder, self._config))

    def on_metrics(self, metrics: Mapping[str, Any]) -> None:
        if not self._log_scalars:
            return
        nested = {
            key: dict(enumerate(value, 1)) if isinstance(value, list) else value for key, value in metrics.items()
        }
        scalars = {name: value for name, value in flatten_keys(nested).items() if isinstance(value, int | float)}
        step = int(scalars.pop("step"))
        with self._disabling_on_error():
            self._log_scalars(step, scalars)

    @contextmanager
    def _disabling_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._log_scalars = None
            log.warning("going on without %s: %s", self._name, error)


@contextmanager
def add_trackers(config: Config, callback: Callback) -> Iterator[Callback]:
    """Yield a callback that calls `callback`, the monitors and the config's trackers, which close with the block."""
    for name in config.trackers:
        if not find_spec(name):
            raise ConfigError(f"trackers: {name} is not installed; run: pip install {name}")
    with ExitStack() as stack:
        trackers = [Tracker(name, config, stack) for name in dict.fromkeys(config.trackers)]
        yield CallbackList(callback, RewardMonitor(), PrefixMonitor(), *trackers)
