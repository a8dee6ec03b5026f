"""Running a user's Python file once in a command, also where a plug-in is imported from it."""

import runpy
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from typing import Any

_earlier_modules = ContextVar[frozenset[str] | None]("earlier_modules", default=None)


@contextmanager
def loading_files_once() -> Iterator[None]:
    """In the block, `run_file` and imports share a file's module. Across blocks, `run_file` sees edits to it."""
    token = _earlier_modules.set(frozenset(sys.modules))
    try:
        yield
    finally:
        _earlier_modules.reset(token)


def run_file(path: Path) -> Mapping[str, Any]:
    """Run a Python file, and return what it defines."""
    name = path.stem
    earlier = _earlier_modules.get()
    is_shared = earlier is not None and name not in earlier and name.isidentifier()
    spec = find_spec(name) if is_shared else None
    if not (spec and spec.has_location and spec.origin and path.samefile(spec.origin)):
        return runpy.run_path(str(path))
    if name not in sys.modules:
        sys.modules[name] = module = module_from_spec(spec)
        try:  # not by an import, whose cached bytecode would be a copy of the tasks' answers that nothing hides
            exec(compile(path.read_bytes(), spec.origin, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return vars(sys.modules[name])
