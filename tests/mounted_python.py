"""The tests' own Python and packages, mounted in a sandbox, so that it can run real clients and servers."""

import sys
import sysconfig
from pathlib import Path

import sandgym

SPEC = sandgym.SandboxSpec(
    mounts={"/.packages": Path(sysconfig.get_path("purelib")), "/.python": Path(sys.base_prefix)}
)
PYTHON = f"env PYTHONPATH=/.packages LD_LIBRARY_PATH=/.python/lib /.python/bin/python{sysconfig.get_python_version()}"
