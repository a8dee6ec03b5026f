import os
from pathlib import Path

import pytest
from hypothesis import settings

from sandgym.providers.local.provider import LocalProvider

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"  # tests run side by side, and idle threads would spin on each other's cores
# Tests reach no engine or account but those that they start, unless they are asked to.
if not os.environ.get("SANDGYM_LAB"):
    os.environ["DOCKER_HOST"] = "unix:///dev/null/none"
if not os.environ.get("SANDGYM_LIVE_BOAT"):
    os.environ.pop("BOAT_API_KEY", None)
os.environ.pop("HARBOR_ENV_TYPE", None)
settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.register_profile("deep", derandomize=False, max_examples=3000, deadline=None, database=None, print_blob=True)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture
def provider():
    return LocalProvider()


@pytest.fixture(autouse=True)
def own_directory(tmp_path, monkeypatch):
    """Runs with no --out land in the working directory."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """For the viewer's indexes."""
    monkeypatch.setenv(
        "HF_HOME",
        os.environ.get("HF_HOME", f"{os.environ.get('XDG_CACHE_HOME') or Path.home() / '.cache'}/huggingface"),
    )
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def tokenizer():
    from helpers import SMOL

    from sandgym.policy.models import load_tokenizer

    return load_tokenizer(SMOL)


@pytest.fixture(scope="session")
def tiny_folder(tokenizer, tmp_path_factory):
    """A random model and a tokenizer of single bytes, saved as `from_pretrained` wants them."""
    from tiny import tiny_model

    tokenizer = tokenizer.train_new_from_iterator([""], vocab_size=1, show_progress=False)
    folder = tmp_path_factory.mktemp("tiny")
    tiny_model(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
