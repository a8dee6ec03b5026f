import os

import pytest


@pytest.fixture(autouse=True, scope="session")
def has_templates():
    if not os.environ.get("SANDGYM_TEMPLATES"):
        pytest.exit("THE MODEL SUITE CANNOT RUN without real chat templates: use `make test-models`", 1)
