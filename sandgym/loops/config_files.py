"""Reading a config's settings from a YAML file, a preset or a run folder, with those that it `extends`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sandgym.errors import ConfigError
from sandgym.loops.config_sections import DEFAULT_EVAL_COUNT, DEFAULT_RUN_COUNT
from sandgym.utils.settings import merge_settings
from sandgym.utils.yaml import read_yaml

PRESETS = Path(__file__).parents[1] / "presets"


def read_with_bases(source: str | Path | Mapping[str, Any], extended_by: tuple[Path, ...] = ()) -> Mapping[str, Any]:
    """Read the settings of `source` on top of those that it `extends`. `extended_by` are the files that led here."""
    if not isinstance(source, Mapping):
        path = _find_config_file(source, extended_by[-1].parent if extended_by else Path())
        if path.resolve() in extended_by:
            raise ConfigError(f"{path}: extends: it leads back to this file")
        source = read_yaml(path)
        extended_by = (*extended_by, path.resolve())
    # A run folder's config also says what made it, and which counts were set.
    settings = {key: value for key, value in source.items() if key not in ("extends", "made_by", "counts_set")}
    if "made_by" in source:
        settings = _unset_default_counts(settings, source.get("counts_set") or ())
    if source.get("extends") is None:
        return settings
    return dict(merge_settings(read_with_bases(str(source["extends"]), extended_by), settings))


def _unset_default_counts(stored: dict[str, Any], counts_set: Any) -> dict[str, Any]:
    """Remove from a stored run's config each `count` that is only its default, so that it caps no fixed tasks."""

    def unset(section: Mapping[str, Any], default: int) -> dict[str, Any]:
        return {key: value for key, value in section.items() if (key, value) != ("count", default)}

    if "count" not in counts_set:
        stored = unset(stored, DEFAULT_RUN_COUNT)
    if "eval.count" not in counts_set and isinstance(stored.get("eval"), Mapping):
        stored = stored | {"eval": unset(stored["eval"], DEFAULT_EVAL_COUNT)}
    return stored


def _find_config_file(name: str | Path, folder: Path) -> Path:
    """Find the file `name` in `folder`, or else the preset of that name."""
    path = folder / Path(name).expanduser()
    if path.exists() and not path.is_dir():
        return path
    presets = {preset.stem: preset for preset in PRESETS.glob("*.yaml")}
    if str(name) not in presets:
        raise ConfigError(f"{name}: no such file, and the presets are: {', '.join(sorted(presets))}")
    return presets[str(name)]
