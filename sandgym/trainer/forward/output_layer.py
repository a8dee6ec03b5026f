"""Running a model in two halves: up to its last hidden states, and from those to logits."""

from typing import Any

import torch
from torch import Tensor


class OutputLayer:
    """A model's output layer, with whatever the model then does to its logits, such as Gemma's soft cap."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._head = model.get_output_embeddings()
        self._one_token = torch.full([1, 1], 5, device=model.device)
        self._transforms_logits = self._check_for_transform()

    def compute_hidden_states(self, **inputs: Any) -> Tensor:
        """Run the model, and return the [batch, tokens, hidden] input of its output layer, which is skipped."""
        captured: list[Tensor] = []

        def capture(_: object, arguments: tuple[Tensor]) -> Tensor:
            captured.append(arguments[0])
            return arguments[0][:, :0]

        with self._head.register_forward_pre_hook(capture):
            self._model(**inputs)
        return captured.pop()

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Map [tokens, hidden] states to [tokens, vocab] float32 logits."""
        logits: Tensor
        if self._transforms_logits:
            # Only the model's own `forward` knows the transform. So it runs on one token, whose state is replaced.
            with self._head.register_forward_pre_hook(lambda *_: hidden_states[None]):
                logits = self._run_one_token()[0]
        else:
            logits = self._head(hidden_states)
        return logits.float()

    @torch.no_grad()
    def _check_for_transform(self) -> bool:
        """Test whether the model's logits are anything but the very tensor that its output layer gave."""
        outputs: list[Tensor] = []
        with self._head.register_forward_hook(lambda _, __, output: outputs.extend([output, output.clone()])):
            logits = self._run_one_token()
        output, copy = outputs
        return logits is not output or not torch.equal(logits, copy)

    def _run_one_token(self) -> Tensor:
        logits: Tensor = self._model(input_ids=self._one_token, use_cache=False).logits
        return logits
