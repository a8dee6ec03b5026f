"""Copying Python packages from the host's environment, for sandboxes that have no network to install them from."""

import io
import json
import zipfile
from collections.abc import Iterable
from functools import cache
from importlib import metadata

from packaging.requirements import Requirement

from sandgym.errors import ConfigError


def read_host_packages(names: Iterable[str]) -> dict[str, bytes]:
    """Return the files of the installed packages `names`, and of all they require, by path under site-packages."""
    files: dict[str, bytes] = {}
    pending = list(names)
    seen = set()
    while pending:
        name = pending.pop()
        try:
            package = metadata.distribution(name)
        except (metadata.PackageNotFoundError, ValueError):
            raise ConfigError(f"the package '{name}' is not installed beside sandgym; pip install it") from None
        if package.name in seen:
            continue
        seen.add(package.name)
        if json.loads(package.read_text("direct_url.json") or "{}").get("dir_info", {}).get("editable"):
            raise ConfigError(f"the package '{name}' cannot be copied, as it is editable; install it without -e")
        paths = [path for path in package.files or () if ".." not in path.parts and path.suffix != ".pyc"]
        files |= {str(path): path.read_binary() for path in paths}
        requirements = map(Requirement, package.requires or ())
        pending += [item.name for item in requirements if not item.marker or item.marker.evaluate({"extra": ""})]
    return files


@cache
def zip_host_pytest() -> bytes:
    """Return the host's pytest as a zip file that Python can import from."""
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in read_host_packages(["pytest"]).items():
            archive.writestr(name, content)
    return data.getvalue()
