"""Scripted replies with a real model's log-probs, so that a learner can check them and train on them."""

import torch

from sandgym.policy.engine import Completion


@torch.no_grad()
def compute_logprobs(model, ids, positions):
    """The log-probs of the tokens at `positions`, from one plain forward pass."""
    before = torch.tensor(positions) - 1
    logits = model(input_ids=torch.tensor([ids]), logits_to_keep=before, use_cache=False).logits[0]
    return torch.log_softmax(logits.float(), -1)[range(len(positions)), [ids[index] for index in positions]]


def force_reply(model, request, reply_ids):
    ids = [*request.prompt, *reply_ids]
    logprobs = compute_logprobs(model, ids, range(len(request.prompt), len(ids))).tolist()
    return Completion(ids=tuple(reply_ids), logprobs=tuple(logprobs), versions=(0,) * len(reply_ids), finish="stop")
