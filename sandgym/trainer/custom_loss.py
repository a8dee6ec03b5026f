"""Calling a user's policy loss, and checking what any loss returns."""

from sandgym import plugins
from sandgym.errors import ConfigError, RunError, error_message
from sandgym.trainer.algorithms.base import LossInputs, LossOutputs, TokenData


def call_policy_loss(name: str, inputs: LossInputs) -> LossOutputs:
    """Call the function `module:attr`, which returns `LossOutputs` or only the tensor of losses."""
    function = plugins.load(name)
    try:
        result = function(inputs)
    except Exception as error:
        raise RunError(f"loss.policy: {name} failed: {error_message(error)}") from error
    outputs = result if isinstance(result, LossOutputs) else LossOutputs(result)
    check_loss_outputs(f"loss.policy: {name}", outputs, inputs)
    return outputs


def check_loss_outputs(source: str, outputs: LossOutputs, inputs: LossInputs) -> None:
    """Raise RunError unless there is a loss for each token. A mean would be broadcast, and give a wrong gradient."""
    if not isinstance(outputs, LossOutputs):
        raise RunError(f"{source} must return sandgym.LossOutputs, not {outputs!r:.60}")
    for name, values in {**outputs.metrics, "loss": outputs.loss}.items():
        if getattr(values, "shape", None) != inputs.logprobs.shape:
            raise RunError(f"{source} must give a {name} for each token, shaped as inputs.logprobs, not {values!r:.60}")
    if not outputs.loss.requires_grad:
        raise RunError(f"{source} gave a loss that does not depend on inputs.logprobs, and so would train nothing")


def try_policy_loss(name: str, *, has_reference: bool, has_teacher: bool) -> None:
    """Try a user's loss on made-up tokens, so that a broken one is refused before any rollout is paid for."""
    import torch

    logprobs = torch.tensor([-1.0, -2.0, -0.5, -3.0], dtype=torch.float32)
    sequence = torch.tensor([0, 0, 1, 1])
    tokens = TokenData(
        sequence=sequence,
        group=sequence * 0,
        rewards=sequence.float(),
        advantages=sequence.float() - 0.5,
        sampler_logprobs=logprobs,
        versions=sequence * 0,
        replies=sequence * 0 + 1,
        old_logprobs=logprobs,
        reference_logprobs=logprobs if has_reference else None,
        teacher_logprobs=logprobs if has_teacher else None,
    )
    try:
        call_policy_loss(name, LossInputs(tokens, logprobs.clone().requires_grad_()))
    except RunError as error:
        raise ConfigError(str(error)) from error
    except ConfigError as error:
        raise ConfigError(f"loss.policy: {error}") from error
