"""Loss scaling, without which small gradients round to 0 in float16. arxiv.org/abs/1710.03740"""

import torch

MAX_SCALE = 2.0**10
MIN_SCALE = 2.0**-6
BACKOFF = 4
GROWTH_INTERVAL = 50


class LossScaler:
    """Keeps the largest scale at which gradients do not overflow. In other dtypes it does nothing.

    It differs from torch's GradScaler in two ways, as an RL run has few steps, and their batches are costly. The scale
    is that of one token's loss, so it suits a batch of any size from the start. And a mini-batch that overflows is
    computed again, and not skipped.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        self._is_enabled = dtype == torch.float16
        self._token_scale = MAX_SCALE
        self._good_updates = 0

    def pick_scale(self, largest_token_weight: float) -> float:
        """Return what to multiply a mini-batch's loss by."""
        return self._token_scale / largest_token_weight if self._is_enabled else 1.0

    def should_retry(self, is_finite: bool) -> bool:
        """Adjust the scale to whether a gradient was finite, and return whether to compute it again."""
        if not self._is_enabled:
            return False
        self._good_updates = self._good_updates + 1 if is_finite else 0
        if is_finite:
            if self._good_updates % GROWTH_INTERVAL == 0:
                self._token_scale = min(MAX_SCALE, self._token_scale * 2)
            return False
        is_overflow = self._token_scale > MIN_SCALE  # otherwise the scale is not the cause
        self._token_scale = self._token_scale / BACKOFF if is_overflow else MAX_SCALE
        return is_overflow

    def metrics(self) -> dict[str, float]:
        return {"loss_scale": self._token_scale} if self._is_enabled else {}
