import os
import shutil
import tempfile

import pytest


@pytest.fixture(autouse=True, scope="session")
def offline():
    if not os.environ.get("SANDGYM_OFFLINE"):
        pytest.exit("THE RAY SUITE CANNOT RUN outside its network namespace: use `make test-ray`", 1)
    scratch = tempfile.mkdtemp(prefix="ray")  # short, for the sockets in it
    os.environ |= {"RAY_TMPDIR": scratch, "RAY_AUTH_MODE": "disabled", "GLOO_SOCKET_IFNAME": "lo", "NO_PROXY": "*"}
    yield
    shutil.rmtree(scratch, ignore_errors=True)
