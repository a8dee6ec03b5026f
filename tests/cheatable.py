"""Tasks with real pytest graders, weak in one way each."""

import functools
import importlib.util
import io
import marshal
import zipfile

from helpers import REWARD, write_task

from sandgym.envs.grading.builtin.host_packages import read_host_packages

TEST = "import sys\nsys.path.insert(0, '/app')\nfrom calc import add\n\ndef test_add():\n    assert add(2, 3) == 5\n"
FIX = "sed -i 's/-/+/' calc.py"
UNGUARDED = "[metadata.sandgym]\nguard = false\n"


@functools.cache
def pytest_zip():
    """Return an importable zip of pytest, which a sandbox's Python lacks."""
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, content in read_host_packages(["pytest"]).items():
            archive.writestr(name, content)
            # As unchecked bytecode too, which saves a second a run where the sandbox's Python is the same as ours.
            header = importlib.util.MAGIC_NUMBER + (1).to_bytes(4, "little") + bytes(8)
            if name.endswith(".py"):
                archive.writestr(f"{name}c", header + marshal.dumps(compile(content, name, "exec")))
    return data.getvalue()


def calc_task(folder, command, toml="", more=None, **environment):
    """Write a task of fixing calc.py, which gives a reward of 1 when `command` exits with 0."""
    test = f"export PYTHONPATH=/tests/pytest.zip; {command}; echo $((!$?)) >{REWARD}"
    more = {"tests/test_calc.py": TEST, "tests/pytest.zip": pytest_zip(), **(more or {})}
    return write_task(folder, toml, test, FIX, more, **{"calc.py": "def add(a, b):\n    return a - b\n", **environment})
