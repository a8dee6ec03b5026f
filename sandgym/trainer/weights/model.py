"""What is trained: all of a model or LoRA adapters on it, and for PPO a value head."""

import copy
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from sandgym.policy.attention.interface import install_tree_attention, make_tree_inputs, supports_tree_attention
from sandgym.policy.models import ADAPTER_NAME, Model, load_model
from sandgym.policy.precision import round_stochastically
from sandgym.trainer.attention.pack import PackAttention
from sandgym.trainer.forward.activation_checkpointing import unwrapped_name, wrap_layers
from sandgym.trainer.forward.logprobs import LogprobForward
from sandgym.trainer.forward.output_layer import OutputLayer
from sandgym.trainer.forward.packing import Pack
from sandgym.trainer.ranks import Ranks
from sandgym.trainer.weights.master_weights import MasterWeights

if TYPE_CHECKING:
    from sandgym.trainer.config import LoraConfig

SAMPLED_WEIGHTS_PER_TENSOR = 4096


class ValueHead(torch.nn.Linear):
    """Predicts the return from a hidden state.

    It starts at 0 and normalises the state, so that one learning rate suits every model.
    """

    def __init__(self, model: Model) -> None:
        super().__init__(model.get_output_embeddings().weight.shape[1], 1, dtype=torch.float32, device=model.device)

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            torch.nn.init.zeros_(parameter)

    def forward(self, hidden_states: Tensor) -> Tensor:
        """[tokens, hidden] states to [tokens] values."""
        normalised = torch.nn.functional.rms_norm(hidden_states.float(), [self.in_features])
        return super().forward(normalised)[:, 0]


class PolicyModel:
    """The model being trained, with its weights in the forms that samplers and checkpoints take.

    `module` is the Hugging Face model, in the dtype that it computes in. It is changed in place.
    """

    ranks = Ranks()
    output_layer_class = OutputLayer

    def __init__(self, module: Model, lora: "LoraConfig | None" = None, seed: int = 0) -> None:
        install_tree_attention(module)
        self.module = module
        self.dtype: torch.dtype = module.dtype
        self.adapters: Any = None
        if lora:
            from sandgym.trainer.weights.lora import add_adapters  # PEFT takes seconds to import

            self.adapters = add_adapters(module, lora, seed)
        wrap_layers(module)
        self._prepare_parameters()
        self._trained = {
            unwrapped_name(name): value for name, value in module.named_parameters() if value.requires_grad
        }
        self.masters = self._make_masters()
        self._output_layer = self.output_layer_class(module)
        self._last_weight_sample = self._sample_weights()

    def make_forward(self, module: Model, budget: int, *, always_checkpoint: bool = False) -> LogprobForward:
        """Make the passes over `module`, which is this model's or a frozen copy of it."""
        return LogprobForward(module, budget, always_checkpoint=always_checkpoint)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yield each tensor of the plain model once, with any adapter merged in.

        The merge is rounded stochastically, and alike each time, so that a sampler and a checkpoint get the same.
        """
        seen = set()
        for name, tensor in self.module.state_dict(keep_vars=True).items():
            if id(tensor) in seen or ".lora_" in name:
                continue
            seen.add(id(tensor))
            tensor = self.ranks.gather(tensor.detach())
            if name.endswith(".base_layer.weight"):
                layer = self.module.get_submodule(name.removesuffix(".base_layer.weight"))
                merged = tensor.float() + self.ranks.gather(layer.get_delta_weight(ADAPTER_NAME).detach())
                tensor = round_stochastically(merged, tensor.dtype, name)
            yield name.replace(".base_layer.", "."), tensor

    def checkpoint_tensors(self) -> dict[str, Tensor]:
        """Collect `tensors`, named and shaped as in the model's files, which is how other programs load them."""
        return dict(revert_weight_conversion(self.module, dict(self.tensors())))

    def collect_tensors(self) -> dict[str, Tensor]:
        """Put `tensors` on the first rank's CPU."""
        return self.ranks.gather_on_first(self.tensors())

    def save(self, folder: Path) -> None:
        """Write a model for `from_pretrained`, with any adapter merged in."""
        tensors = self.collect_tensors()
        if self.ranks.is_first:
            self.module.save_pretrained(folder, state_dict=tensors)
            self.module.config.dtype = self.dtype  # transformers has put the parameters' there, which may be masters
            self.module.config.save_pretrained(folder)

    def save_adapter(self, folder: Path) -> None:
        state = self.adapters.state_dict()
        tensors = self.ranks.gather_on_first((name, state[name]) for name in state if ".lora_" in name)
        if self.ranks.is_first:
            self.adapters.save_pretrained(folder, state_dict=tensors, save_embedding_layers=False)

    def load(self, folder: Path) -> None:
        self.module.load_state_dict(load_model(str(folder), self.dtype, torch.device("cpu")).state_dict())
        self.masters.copy_from_model()

    def load_adapter(self, folder: Path) -> None:
        """Load a saved adapter's weights. Raises RuntimeError if it does not fit this model's."""
        from sandgym.trainer.weights.lora import load_adapter

        load_adapter(self.adapters, folder, self.ranks)

    def copy_frozen(self) -> Model:
        """Copy the model as it is now, with nothing to train."""
        return copy.deepcopy(self.module).requires_grad_(False)

    @torch.no_grad()
    def logits(self, rows: Sequence[Sequence[int]], count: int) -> Tensor:
        """Compute the [rows, count, vocab] logits after the last `count` tokens of `rows`, which are equally long."""
        ids = torch.tensor(rows, device=self.module.device)
        inputs = {"input_ids": ids, "use_cache": False}
        if len(rows) == 1 and supports_tree_attention(self.module):  # it may be long, and must make no dense mask
            length = len(rows[0])
            packed = Pack(ids=list(rows[0]), positions=list(range(length)), ends=[length] * length)
            inputs = make_tree_inputs(ids[0], torch.arange(length, device=ids.device), PackAttention(packed, []))
        hidden_states = self._output_layer.compute_hidden_states(**inputs)[:, -count:]
        return self._output_layer.compute_logits(hidden_states.flatten(0, 1)).view(len(rows), count, -1)

    def measure_change(self) -> float:
        """Estimate the share of the trained weights that have changed in the model since the last call."""
        previous = self._last_weight_sample
        self._last_weight_sample = self._sample_weights()
        shares = torch.stack(
            [(old != new).sum() / max(1, len(new)) for old, new in zip(previous, self._last_weight_sample, strict=True)]
        )
        sizes = shares.new_tensor([parameter.numel() for parameter in self._trained.values()])
        return float((shares * sizes).sum() / sizes.sum())

    def _prepare_parameters(self) -> None:
        """Ready the parameters for training, before their masters are made. A sharded model shards them here."""
        embedding = self.module.get_input_embeddings()
        if embedding.weight is self.module.get_output_embeddings().weight:
            # Its few rows are then added to the output layer's gradient, and each pass saves a table of zeros.
            embedding.sparse = True

    def _make_masters(self) -> MasterWeights:
        return MasterWeights(self._trained)

    def _sample_weights(self) -> list[Tensor]:
        """Copy evenly spaced entries of each trained tensor. The stride is odd, so that it does not follow a column."""
        flat = [self.ranks.local(parameter.detach()).flatten() for parameter in self._trained.values()]
        return [weights[:: len(weights) // SAMPLED_WEIGHTS_PER_TENSOR | 1].clone() for weights in flat]
