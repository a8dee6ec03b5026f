"""The contract on every provider that runs images."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from fake_boat import KEY, FakeBoat
from lab import IMAGES, OUTSIDE, REGISTRY
from nobody import CHECKOUT, pytest_as_nobody

from sandgym import SandboxSpec
from sandgym.contract import ProviderContract
from sandgym.contract.network import NetworkContract

pytestmark = pytest.mark.docker
DEBIAN = SandboxSpec(image="debian:12")


class TestLocalImage(ProviderContract):
    config = {"provider": "local", "images": IMAGES}  # noqa: RUF012
    spec = DEBIAN
    outside = OUTSIDE


class TestLocalHostTools(NetworkContract):
    """The rest of its contract needs no `outside`, and is in `make test`."""

    config = {"provider": "local"}  # noqa: RUF012
    outside = OUTSIDE


class TestDocker(ProviderContract):
    config = {"provider": "docker", "images": IMAGES}  # noqa: RUF012
    spec = DEBIAN
    outside = OUTSIDE


class TestExample(ProviderContract):
    config = {"provider": {"name": "cli_provider:CliProvider", "program": "docker", "image": f"{REGISTRY}/base"}}  # noqa: RUF012
    outside = OUTSIDE

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def importable(cls):
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(CHECKOUT / "examples")
            patch.setenv("PYTHONPATH", str(CHECKOUT / "examples"))
            yield


class TestBoat(ProviderContract):
    spec = DEBIAN
    outside = OUTSIDE

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def boat(cls):
        with FakeBoat(speed=5) as boat, pytest.MonkeyPatch.context() as patch:
            patch.setenv("BOAT_API_KEY", KEY)
            cls.config = {"provider": boat.options(), "images": IMAGES}
            yield
            assert boat.violations == [] and boat.vms == {}


@pytest.mark.timeout(900)
def test_local_images_work_for_an_ordinary_user(tmp_path):
    """With what such a user has on a usual machine: a home, subordinate ids, and /dev/net/tun."""
    home = Path(os.environ["SANDGYM_LAB"], f"nobody-{os.getpid()}")
    (home / "run").mkdir(parents=True)
    for folder in (home, home / "run"):
        shutil.chown(folder, 65534, 65534)
    (tmp_path / "ids").write_text("nobody:100000:65536\n")
    setup = [["mount", "--bind", tmp_path / "ids", f"/etc/sub{kind}id"] for kind in "ug"]
    setup += [
        ["mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", "/dev/net"],
        ["mknod", "-m666", "/dev/net/tun", "c", 10, 200],
    ]
    env = [f"HOME={home}", f"XDG_RUNTIME_DIR={home}/run", "env", "-uXDG_CACHE_HOME", "-uCONTAINERS_STORAGE_CONF"]
    here = Path(__file__)
    tests = [f"{here}::TestLocalImage", f"{here.with_name('test_images.py')}::test_an_image_runs_as_it_says[local]"]
    printed = pytest_as_nobody(tmp_path, ["-m", "docker", *tests], setup, env)
    assert "several_users" not in printed and "outside" not in printed  # these were not skipped


async def test_a_public_network_unmounts_nothing_of_the_hosts(provider, tmp_path):
    """As under systemd, and in Docker's data folder, the outer mount is shared."""
    (outer := tmp_path / "outer").mkdir()
    script = "mount -t tmpfs none $0 && mount --make-shared $0 && mkdir $0/inner && mount -t tmpfs none $0/inner"
    subprocess.run(["sh", "-c", script, outer], check=True)
    try:
        async with provider.open(SandboxSpec(network="public")):
            assert (outer / "inner").is_mount()
    finally:
        subprocess.run(["umount", "--recursive", outer], check=True)
