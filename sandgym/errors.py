"""Exceptions. Each type says who is at fault, which decides an episode's outcome and the exit status."""

from collections.abc import Iterator
from contextlib import contextmanager


class SandgymError(Exception):
    """A failure whose message is written for the user."""


class ConfigError(SandgymError, ValueError):
    """A bad setting or task, found before anything starts."""


class TasksNotMadeYet(ConfigError):
    """A task set is missing, whose source says how it is `made_by`."""


class RunError(SandgymError):
    """The run cannot go on."""


class EpisodeAborted(RunError):
    """An episode has no reward. Raise it in a grader, reward function, tool or agent to abort that episode only."""


class StoreError(RunError):
    """A folder or an object store that runs share could not be read or written."""


class StopTraining(Exception):
    """Raise it in a callback to end a training run cleanly, with a final checkpoint."""


class ProviderError(SandgymError):
    """The provider lost a sandbox or could not make one. The episode aborts."""


class CommandError(ProviderError):
    """A program on the host failed. The message has the end of its `output`."""

    def __init__(self, message: str, output: str) -> None:
        super().__init__(message)
        self.output = output


class ImageError(ProviderError):
    """An image could not be built or pulled, though the builder works. Only that image's tasks are affected."""

    PREFIX = "could not get the image of "
    """How its message, and so an aborted episode's reason, begins."""


class EngineError(SandgymError):
    """The engine gave no usable reply. The episode aborts."""


class ChatTemplateError(EngineError):
    """The model's chat template refuses the agent's messages."""


class SandboxError(SandgymError):
    """An operation failed inside a sandbox whose provider is healthy, so the agent may be the cause."""


class GradingError(SandgymError):
    """A grader gave no reward. A control decides whether the agent or the task is at fault."""


class DownloadError(GradingError):
    """A grader could not fetch its test runner. Networks come and go, so only a fresh control tells."""


class GraderException(GradingError):
    """A grader function raised an exception of its own."""


class GraderTimeout(GradingError):
    """A grader ran out of time in the sandbox, where the agent's code may be what was slow."""


class GraderUnreachable(GradingError):
    """A grader function could not reach a service, or hung on the host. Neither is the agent's doing."""


class AgentBrokeSandbox(SandgymError):
    """A control has shown that the agent broke its grading or its next step. `idle_reward` is the control's."""

    def __init__(self, reason: str, idle_reward: float) -> None:
        super().__init__(reason)
        self.idle_reward = idle_reward


class PolicyLimit(SandgymError):
    """The agent ran out of something. The episode is graded as it stands."""


def first_error(error: Exception) -> Exception:
    """Return the first exception inside an ExceptionGroup, or any other exception as it is."""
    return first_error(error.exceptions[0]) if isinstance(error, ExceptionGroup) else error


def error_message(error: Exception) -> str:
    """Format an exception for users. sandgym's own are written to be read, and others need their type."""
    return str(error) if isinstance(error, SandgymError) else f"{type(error).__name__}: {error}"


def shorten_error(error: BaseException) -> str:
    """Put a library's message, which may fill pages, on one line of bounded length."""
    return " ".join(str(error).split())[:400]


@contextmanager
def unwrap_exception_group() -> Iterator[None]:
    """Raise the first exception of a TaskGroup in the block, so that callers need not handle groups."""
    try:
        yield
    except ExceptionGroup as errors:
        raise first_error(errors) from None


@contextmanager
def as_provider_error() -> Iterator[None]:
    """Turn a SandboxError into a ProviderError, in a block where no agent has acted yet and so none is to blame."""
    try:
        yield
    except SandboxError as error:
        raise ProviderError(f"the task's sandbox did not get ready: {error}") from error
