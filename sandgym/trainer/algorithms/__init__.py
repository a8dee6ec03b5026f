"""Training algorithms. A new one is a subclass of `base.Algorithm` in a file of its own, and a line here."""

from sandgym.trainer.algorithms.base import Algorithm
from sandgym.trainer.algorithms.distill import Distill
from sandgym.trainer.algorithms.dpo import DPO
from sandgym.trainer.algorithms.grpo import GRPO
from sandgym.trainer.algorithms.ppo import PPO
from sandgym.trainer.algorithms.sft import SFT

ALGORITHMS: dict[str, type[Algorithm]] = {"grpo": GRPO, "ppo": PPO, "sft": SFT, "dpo": DPO, "distill": Distill}
