"""The `sandgym images` commands: build, list and prune."""

from cyclopts import App

from sandgym.cli.arguments import build_config
from sandgym.errors import ConfigError
from sandgym.utils.terminal import escape_controls

images = App(name="images", help="Build, list and remove task images.")


@images.command
def build(
    *tasks: str,
    config: str | None = None,
    provider: str | None = None,
    platform: str | None = None,
    jobs: int | None = None,
    push: bool = False,
) -> int:
    """Build or pull the images of tasks ahead of a run. Run it again to continue where it stopped.

    Parameters
    ----------
    tasks
        Task folders, folders of them, families' files or names; then any overrides, as key.path=value.
    config
        A YAML file or a preset.
    provider
        Where the tasks will run: local, docker or boat.
    platform
        Such as linux/amd64. By default this machine's, or Boat's.
    jobs
        Builds at once.
    push
        Push built images to images.registry, so that other machines pull them.
    """
    import asyncio

    from sandgym.tasktools.images import build_images

    settings = build_config(config, tasks, {"provider": provider, "images.platform": platform, "images.jobs": jobs})

    async def build_and_report() -> int:
        ready = failed = 0
        async for image, problem in build_images(settings, push=push):
            if problem:
                failed += 1
            else:
                ready += 1
            others = f" and {len(image.tasks) - 1} more" if len(image.tasks) > 1 else ""
            print(escape_controls(f"{image.spec.key}  {image.tasks[0]}{others}: {problem or 'ready'}"), flush=True)
        print(f"{ready} ready, {failed} failed")
        return 1 if failed else 0

    return asyncio.run(build_and_report())


@images.command(name="list")
def list_images() -> int:
    """List the task images on this machine."""
    import asyncio

    from sandgym.tasktools.images import list_stored_images

    for image in asyncio.run(list_stored_images()):
        print(f"{image.key}  {image.place:<7}  {image.source}")
    return 0


@images.command
def prune(*keep: str, config: str | None = None, all: bool = False) -> int:
    """Remove task images, except those that the given tasks use. Base images are never removed from a builder.

    Parameters
    ----------
    keep
        The tasks whose images stay; then any overrides, as key.path=value.
    config
        A YAML file or a preset, whose tasks' images stay.
    all
        Keep none.
    """
    import asyncio

    from sandgym.tasktools.images import list_required_images, prune_images

    if all == bool(keep or config):
        raise ConfigError("give either the tasks whose images stay, or --all")

    async def prune_and_report() -> None:
        required = [] if all else await list_required_images(build_config(config, keep, {}))
        async for image, removed in prune_images({image.spec.key for image in required}):
            print(f"{image.key}  {image.place:<7}  {'removed' if removed else 'kept, as it is in use'}")

    asyncio.run(prune_and_report())
    return 0
