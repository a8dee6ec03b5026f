import os

import pytest


@pytest.fixture(autouse=True, scope="session")
def offline():
    if not os.environ.get("SANDGYM_OFFLINE"):
        pytest.exit("THE VLLM SUITE CANNOT RUN outside its network namespace: use `make test-vllm`", 1)


@pytest.fixture(scope="session")
def wide_tiny(tiny_folder, tmp_path_factory):
    """The CPU build has attention for heads of 64."""
    from tiny import tiny_model

    from sandgym.policy.models import load_tokenizer

    tokenizer, folder = load_tokenizer(str(tiny_folder)), tmp_path_factory.mktemp("wide")
    shape = {"hidden_size": 64, "head_dim": 64, "initializer_range": 0.1}
    tiny_model(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **shape).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
