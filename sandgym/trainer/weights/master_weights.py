"""Float32 master weights for a model that computes in 16 bits."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import Parameter

from sandgym.policy.precision import dither


class MasterWeights:
    """The float32 parameters that an optimizer updates, for the `working` ones that a model computes with.

    A working weight is always its master, rounded. So the learner computes with the very weights that the sampler and
    the checkpoint get. Masters start dithered, so that even the first small step changes its share of them.
    Gradients add up in float32 too. A float32 parameter is its own master.
    """

    def __init__(self, working: dict[str, Parameter]) -> None:
        self.parameters = dict(working)
        self._working = {name: parameter for name, parameter in working.items() if parameter.dtype != torch.float32}
        for name, parameter in self._working.items():
            self.parameters[name] = Parameter(torch.empty_like(parameter, dtype=torch.float32))
            parameter.register_post_accumulate_grad_hook(partial(_move_gradient, self.parameters[name]))
        self.copy_from_model()

    @torch.no_grad()
    def copy_from_model(self) -> None:
        """Start the masters afresh from the model's weights."""
        for name, parameter in self._working.items():
            self.parameters[name].copy_(dither(parameter, parameter.dtype, name))

    @torch.no_grad()
    def copy_to_model(self) -> None:
        """Round the masters into the model, after an optimizer step."""
        for name, parameter in self._working.items():
            parameter.copy_(self.parameters[name])

    def state_dict(self) -> dict[str, Tensor]:
        """Return the masters that are not in the model itself."""
        return {name: self.parameters[name].detach() for name in self._working}

    @torch.no_grad()
    def restore(self, name: str, master: Tensor) -> None:
        """Take a stored master, if it rounds to the model's weights. It does not in another dtype or policy."""
        parameter = self._working.get(name)
        if parameter is not None and torch.equal(master.to(parameter), parameter):
            self.parameters[name].copy_(master)


def _move_gradient(master: Parameter, working: Tensor) -> None:
    gradient = working.grad
    assert gradient is not None
    working.grad = None
    if master.grad is None:
        master.grad = gradient.to_dense().float()
    else:
        master.grad += gradient.float() if gradient.is_sparse else gradient
