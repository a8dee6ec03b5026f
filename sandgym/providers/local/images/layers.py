"""Image layers, each unpacked once however many images have it, and the overlays that stack them."""

import asyncio
import os
import shlex
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import IO

from sandgym.errors import ProviderError
from sandgym.providers.images.builders import Builder, Image
from sandgym.providers.local import mounts
from sandgym.providers.local.client import CallError
from sandgym.providers.local.host_tools import NETWORK_ETC
from sandgym.providers.local.images.scratch import Scratch
from sandgym.providers.local.launcher import NamespaceInit

UPPER_DIR = f"{mounts.LAYER}/upper"
NAME_LENGTH = 20  # of a layer's digest. Mount options hold 4,096 bytes, and an image up to 127 layers
TOP_LAYER = "top"  # what a container engine would add at each start

# An archive marks a deleted file with `.wh.NAME`, and a replaced folder with `.wh..wh..opq`. An overlay wants a device
# for the first, and for the second an attribute, which is copied from /layer as setfattr is seldom installed.
CONVERT_WHITEOUTS = """
for marker; do
    rm -rf "$marker"
    case $marker in
    */.wh..wh..opq) cp -rT --preserve=xattr /layer "${marker%/*}" ;;
    *) mknod "${marker%/*}/${marker##*/.wh.}" c 0 0 ;;
    esac || exit
done"""


def list_layer_names(image: Image) -> list[str]:
    """Return the folders that make up `image`, the topmost first. An overlay refuses to have one twice."""
    return list(dict.fromkeys([TOP_LAYER, *(digest[:NAME_LENGTH] for digest in reversed(image.layers))]))


class Layers:
    """A folder with each layer's files in `NAME/`, and their size in `NAME.bytes`."""

    def __init__(self, path: Path, scratch: Scratch) -> None:
        self._path = path
        self._scratch = scratch
        self._host = scratch.host
        self._unpacking = defaultdict[str, asyncio.Lock](asyncio.Lock)

    def read_sizes(self) -> dict[str, int]:
        """Return the bytes that each layer takes on the disk, by name."""
        return {path.stem: int(path.read_text() or 0) for path in self._path.glob("*.bytes")}

    def move_out(self, name: str, target: Path) -> None:
        """Move a layer into the folder `target`, to be deleted there."""
        (self._path / f"{name}.bytes").unlink()
        with suppress(FileNotFoundError):  # a run was killed between writing the size and the layer
            (self._path / name).rename(target / name)

    async def add(self, image: Image, builder: Builder) -> None:
        """Unpack those of the image's layers that are not here yet."""
        self._path.mkdir(exist_ok=True)
        self._path.chmod(0o755)
        if not (self._path / TOP_LAYER).exists():
            await self._create(TOP_LAYER, _make_top_layer_script())
        # Images on one base wait for the first of them to unpack it.
        while missing := self._list_missing(image):
            async with self._unpacking[missing[0]]:
                if missing == self._list_missing(image):
                    await self._unpack(image, builder, missing)

    @asynccontextmanager
    async def overlay(
        self, image: Image, archive: IO[bytes] | None, spec_mounts: Mapping[str, Path]
    ) -> AsyncIterator[NamespaceInit]:
        """Start a namespace init with a writable layer over `image` at /box. `archive` holds a snapshot's layer."""
        try:
            async with self._mount_overlay(image, archive, spec_mounts) as init:
                yield init
        finally:
            task = asyncio.current_task()
            if not task or not task.cancelling():  # an error would replace the cancellation
                # If the disk is full even with the sandbox's own files gone, no failure in there was the agent's.
                self._scratch.check_disk_space()

    @asynccontextmanager
    async def _mount_overlay(
        self, image: Image, archive: IO[bytes] | None, spec_mounts: Mapping[str, Path]
    ) -> AsyncIterator[NamespaceInit]:
        scratch = self._scratch
        async with (
            scratch.folder("upper", "work") as folder,
            scratch.start_init({mounts.LAYER: folder}, spec_mounts) as init,
        ):
            if archive:
                await init.unpack(archive, UPPER_DIR)
            lower = ":".join(f"{mounts.LAYERS}/{name}" for name in list_layer_names(image))
            # Volatile, or each unmount would wait for the whole disk to sync.
            options = f"lowerdir={lower},upperdir={UPPER_DIR},workdir={mounts.LAYER}/work,userxattr,volatile"
            try:
                await init.client.call("apply", [("mount", mounts.SANDBOX_ROOT, "overlay", options)])
            except CallError as error:
                requirements = f"it needs Linux 5.11, and {scratch.path} on a local disk (set XDG_CACHE_HOME)"
                raise ProviderError(f"could not mount an overlay ({error}); {requirements}") from None
            yield init

    def _list_missing(self, image: Image) -> list[str]:
        return [digest for digest in dict.fromkeys(image.layers) if not (self._path / digest[:NAME_LENGTH]).exists()]

    async def _unpack(self, image: Image, builder: Builder, digests: Sequence[str]) -> None:
        tar = ["tar", "-xpf", "/dev/stdin", "--numeric-owner", "--anchored", "--exclude=dev/*", "--exclude=./dev/*"]
        if not self._host.has_several_users:
            tar.append("--no-same-owner")
        find = ["find", ".", "-depth", "-name", ".wh.*", "-exec", "sh", "-c", CONVERT_WHITEOUTS, "sh", "{}", "+"]
        async with self._scratch.folder() as folder:
            paths = await builder.export_layers(image, folder, set(image.layers) - set(digests))
            archives = dict(zip(image.layers, paths, strict=True))
            for digest in digests:
                archives[digest].chmod(0o644)  # tar opens it anew, as it unpacks a compressed one only by name
                await self._create(digest[:NAME_LENGTH], f"{shlex.join(tar)} && {shlex.join(find)}", archives[digest])

    async def _create(self, name: str, script: str, stdin: Path = Path(os.devnull)) -> None:
        """Add the layer that `script` writes. It runs in a sandbox, as archives are untrusted and have other owners."""
        async with self._scratch.folder("root", "opaque") as folder:
            os.setxattr(folder / "opaque", "user.overlay.opaque", b"y")
            folders = {mounts.SANDBOX_ROOT: folder / "root", mounts.LAYER: folder / "opaque"}
            async with self._scratch.start_init(folders) as init:
                output = await init.run(
                    ["/bin/sh", "-c", f"cd /box && {script} && chmod 755 . && du -sB1 ."], file=stdin
                )
            (self._path / f"{name}.bytes").write_text(output.split()[-2])
            try:
                (folder / "root").rename(self._path / name)
            except OSError:
                if not (self._path / name).exists():  # otherwise another run was faster
                    raise


def _make_top_layer_script() -> str:
    steps = ["mkdir etc", "mkdir -p -m 777 logs/agent logs/artifacts logs/verifier"]
    steps += [f"printf %s {shlex.quote(text)} >etc/{name}" for name, text in NETWORK_ETC.items()]
    return " && ".join(steps)
