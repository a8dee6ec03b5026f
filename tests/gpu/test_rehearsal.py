"""`make test-gpu` still runs, with none of sandgym's other dependencies."""

import subprocess
import sys
from pathlib import Path

import pytest

WITHOUT_DEPENDENCIES = """
import runpy, sys
sys.modules.update(dict.fromkeys(["pydantic", "wrapt", "peft", "renderers", "tenacity", "pytest"]))
sys.modules.update(dict.fromkeys(["gymnasium", "aiohttp", "docker", "cloudpickle"]))
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.slow
def test_the_gpu_check_can_be_rehearsed_on_the_cpu():
    script = Path(__file__).with_name("check_gpu.py")
    command = [sys.executable, "-c", WITHOUT_DEPENDENCIES, str(script), "--rehearse"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0 and "times as fast" in result.stdout, result.stderr
