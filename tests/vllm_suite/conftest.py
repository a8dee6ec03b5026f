import os

import pytest


@pytest.fixture(autouse=True, scope="session")
def offline():
    if not os.environ.get("SANDGYM_OFFLINE"):
        pytest.exit("THE VLLM SUITE CANNOT RUN outside its network namespace: use `make test-vllm`", 1)


@pytest.fixture(scope="session")
def wide_tiny(tiny_folder, tmp_path_factory):
    from tiny import save_wide_model

    return save_wide_model(tiny_folder, tmp_path_factory.mktemp("wide"))
