import os

import pytest


@pytest.fixture(autouse=True, scope="session")
def in_the_lab():
    if not os.environ.get("SANDGYM_LAB"):
        pytest.exit("THE HARBOR SUITE CANNOT RUN outside its lab: use `make test-harbor`", 1)
