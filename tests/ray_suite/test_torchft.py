"""The islands' outer step against torchft's."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from sandgym.loops.islands.merging import take_outer_step

pytestmark = pytest.mark.ray


def test_the_outer_step_is_that_of_torchfts_diloco():
    changes = torch.randn(2, 4, 3, generator=torch.Generator().manual_seed(0)) / 5  # [islands, rounds, weights]
    command = [sys.executable, Path(__file__).with_name("torchft_replicas.py"), json.dumps(changes.tolist())]
    env = os.environ | {"PYTHONPATH": os.environ["SANDGYM_TORCHFT"]}
    theirs = json.loads(subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True, timeout=200).stdout)

    anchor, velocity, ours = torch.ones(3), torch.zeros(3), []
    for mean in changes.mean(0):
        anchor, velocity = take_outer_step(anchor, velocity, mean, lr=0.7, momentum=0.9)
        ours.append(anchor)
    torch.testing.assert_close(torch.stack(ours).expand(2, -1, -1), torch.tensor(theirs), rtol=0, atol=1e-6)
