"""A policy loss of your own: REINFORCE that pushes a bad token down only half as hard as it pulls a good one up.

sandgym train demo loss.policy=examples.custom_loss:asymmetric_reinforce
"""

import sandgym

NEGATIVE_WEIGHT = 0.5


def asymmetric_reinforce(inputs: sandgym.LossInputs) -> sandgym.LossOutputs:
    """Compute -w A log pi for each token, where w is 1 for a positive advantage A, and otherwise NEGATIVE_WEIGHT."""
    advantages = inputs.tokens.advantages  # [tokens]
    is_positive = advantages > 0
    weighted = advantages.where(is_positive, NEGATIVE_WEIGHT * advantages)
    return sandgym.LossOutputs(-weighted * inputs.logprobs, metrics={"positive_fraction": is_positive})
