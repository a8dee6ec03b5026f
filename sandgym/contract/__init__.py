"""The tests that every provider must pass. They need the `contract` extra, and an image with bash and python3.

class TestMine(ProviderContract):
    config = {"provider": "my_package:MyProvider"}
"""

import pytest

pytest.register_assert_rewrite(
    *(f"{__name__}.{name}" for name in ("shell", "confinement", "network", "streams", "rewards"))
)

from sandgym.contract.confinement import ConfinementContract  # noqa: E402
from sandgym.contract.network import NetworkContract  # noqa: E402
from sandgym.contract.rewards import RewardContract  # noqa: E402
from sandgym.contract.shell import ShellContract  # noqa: E402
from sandgym.contract.streams import StreamContract  # noqa: E402

__all__ = ["ProviderContract"]


class ProviderContract(ShellContract, ConfinementContract, NetworkContract, StreamContract, RewardContract):
    """The whole contract. Subclass it under a name that pytest collects, and set the attributes of `ContractBase`."""
