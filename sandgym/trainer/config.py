"""The learner's settings. Apart from it, so that reading a config does not load torch."""

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from sandgym.settings import Settings


class LearnerConfig(Settings):
    lr: PositiveFloat = 1e-6
    warmup_steps: NonNegativeInt = 0
    final_lr_ratio: float = Field(default=1.0, gt=0, le=1)
    """After the warm-up the rate falls linearly, to this share of `lr` at the last step."""
    weight_decay: float = Field(default=0.0, ge=0)
    max_grad_norm: PositiveFloat = 1.0
    clip: float = Field(default=0.2, gt=0, lt=1)
    """How far a token's probability may move from the sampler's, as a ratio, before it stops giving gradient."""
    micro_batch_tokens: PositiveInt = 1024
    """Tokens in one forward pass. It sets the memory used, and not the result."""

    def rate(self, step: int, steps: int) -> float:
        """The learning rate of update `step`, counted from 1."""
        if step <= self.warmup_steps:
            return self.lr * step / (self.warmup_steps + 1)
        progress = (step - self.warmup_steps - 1) / max(1, steps - self.warmup_steps - 1)
        return self.lr * (1 - progress * (1 - self.final_lr_ratio))
