"""The `sandgym tasks import` command."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from sandgym.cli.arguments import Repeated
from sandgym.cli.tasks.generating import load_sandbox_config, report_written
from sandgym.errors import ConfigError
from sandgym.utils.terminal import escape_controls


def import_rows(
    file: Path,
    out: Path | None = None,
    *,
    column: Repeated = (),
    image: str | None = None,
    skip_broken: bool = False,
    split: str | None = None,
    subset: str | None = None,
    repo: Path | None = None,
    package: Repeated = (),
    provider: str | None = None,
    config: str | None = None,
) -> int:
    """Make tasks from a data set's rows: changes to repositories, programs, functions, or questions.

    Parameters
    ----------
    file
        JSON lines, JSON, CSV or Parquet, of which the first three may be gzipped. Or a data set's name on the Hub.
    out
        The new folder. By default it is named after the file.
    column
        FIELD=NAME, for a column with another name. See docs/datasets.md for each kind's fields.
    image
        An image with Python and any packages that the rows need.
    skip_broken
        Go on without the rows that give no task.
    split
        The split of a data set on the Hub.
    subset
        The subset of a data set on the Hub.
    repo
        The git repository that the rows' patches apply to. Its files go into the set, so the rows need no image.
    package
        With --repo: a Python package that its tests need, which is copied from sandgym's own environment.
    provider
        With --repo: where to try a sandbox.
    config
        With --repo: a YAML file, for its provider and images.
    """
    from sandgym.tasktools.importers.run import ImportOptions, import_table
    from sandgym.tasktools.set_writer import require_new_folder

    for mapping in column:
        if "=" not in mapping:
            raise ConfigError(f"--column: write FIELD=NAME, not '{mapping}'")
    out = out or Path(file.name.partition(".")[0])
    require_new_folder(out)  # before a download
    options = ImportOptions(
        config=load_sandbox_config(config, out, provider),
        columns=dict(mapping.split("=", 1) for mapping in column),
        image=image,
        repo=repo,
        packages=package,
        skip_broken=skip_broken,
    )
    read_rows = _open_table(file, subset, split)
    count = import_table(read_rows, str(file), out, options, lambda line: print(escape_controls(line)))
    report_written(count, out)
    return 0


def _open_table(file: Path, subset: str | None, split: str | None) -> Callable[[], Iterable[dict[str, Any]]]:
    """Return a function that reads the rows from the start."""
    from sandgym.tasktools.importers import hub, tables

    has_table_suffix = tables.get_suffix(file) in tables.SUFFIXES
    is_hub_name = len(file.parts) == 2 and not file.is_absolute() and not file.parent.exists()
    if not has_table_suffix and (file.is_dir() or is_hub_name):
        rows = hub.load_hub_rows(str(file), subset, split)
        return lambda: rows
    if split or subset:
        raise ConfigError(f"--split and --subset are for a data set on the Hub, which is named OWNER/NAME, not {file}")
    return partial(tables.read_rows, file)
