"""How each published set of repository rows is run: its image, its test command and its log parser."""

import re
import shlex
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from sandgym.envs.grading.repository.log_parsers import load_parser
from sandgym.errors import ConfigError

TESTBED = "/testbed"
# SWE-Gym's commands are in no package. All its repositories use pytest.
SWE_GYM_REPOS = {
    "bokeh/bokeh", "conan-io/conan", "dask/dask", "facebookresearch/hydra", "getmoto/moto", "iterative/dvc",
    "modin-project/modin", "pandas-dev/pandas", "project-monai/monai", "pydantic/pydantic", "python/mypy",
}  # fmt: skip
R2E_HIDDEN_PATHS = (
    "/r2e_tests", "r2e_tests", "run_tests.sh", "/run_tests.sh", "expected_test_output.json", "execution_result.json",
    "parsed_commit.json", "modified_files.json", "modified_entities.json", "syn_issue.json",
)  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How a row's tests are run. With no command, pytest runs the files that its lists name."""

    image: str | None = None
    workdir: str = TESTBED
    install: str = ""
    command: str = ""
    parser: str = "builtin"


R2E_RECIPE = Recipe(command="[ -e r2e_tests ] || ln -s /r2e_tests r2e_tests\nbash run_tests.sh", parser="r2e")


def find_swebench_recipe(repo: str, version: str, instance_id: str, test_patch: str) -> Recipe | None:
    """Return the recipe of a row of SWE-bench or SWE-Gym, or None if it is of neither."""
    _require_package("swebench")
    from swebench.harness.constants import MAP_REPO_TO_EXT, MAP_REPO_VERSION_TO_SPECS
    from swebench.harness.log_parsers import MAP_REPO_TO_PARSER

    if repo.lower() in SWE_GYM_REPOS:
        return _make_swe_gym_recipe(repo, instance_id, test_patch)
    if repo not in MAP_REPO_VERSION_TO_SPECS:
        return None
    specs = MAP_REPO_VERSION_TO_SPECS[repo].get(version)
    if not specs:
        known = ", ".join(MAP_REPO_VERSION_TO_SPECS[repo])
        raise ValueError(f"version: swebench has no commands for {repo} at '{version}', only at {known:.200}")
    is_python = MAP_REPO_TO_EXT[repo] == "py"
    command = _join_commands(specs["test_cmd"])
    if is_python:
        command += f" {_format_test_arguments(repo, test_patch)}"
    return Recipe(
        image=f"swebench/sweb.eval.x86_64.{instance_id.lower().replace('__', '_1776_')}",
        install=_join_commands(specs.get("install" if is_python else "build")),
        command=_join_commands([*specs.get("eval_commands", ()), command]),
        parser=f"swebench:{MAP_REPO_TO_PARSER[repo].__name__}",
    )


def _make_swe_gym_recipe(repo: str, instance_id: str, test_patch: str) -> Recipe:
    command = f"pytest -rA {_format_test_arguments(repo, test_patch)}"
    if repo == "python/mypy":  # its tests are cases in data files
        cases = re.findall(r"\[case ([^\]]+)\]", test_patch)
        command = f"pytest -rA -k {shlex.quote(' or '.join(cases))}" if cases else command
    elif repo == "conan-io/conan":
        command = f"export PYTHONPATH=${{PYTHONPATH:-}}:$PWD\n{command}"
    return Recipe(
        image=f"xingyaoww/sweb.eval.x86_64.{instance_id.lower().replace('__', '_s_')}",
        command=command,
        parser="swebench:parse_log_pytest",
    )


def make_rebench_recipe(config: Any, repo: str, test_patch: str, *, is_version_2: bool) -> Recipe:
    """Return the recipe in a SWE-rebench row's `install_config`."""
    if not (isinstance(config, dict) and config.get("test_cmd")):
        raise ValueError("install_config: it has no test_cmd")
    _require_package("swebench")
    function = config.get("log_parser") or "parse_log_pytest"
    try:
        load_parser(f"swebench:{function}")
    except LookupError:
        raise ValueError(f"install_config: its log_parser, {function}, is not among swebench's") from None
    command = _join_commands(config["test_cmd"])
    return Recipe(
        workdir=f"/{repo.rpartition('/')[2]}" if is_version_2 else TESTBED,
        install=_join_commands(config.get("install")),
        command=command if is_version_2 else f"{command} {_format_test_arguments(repo, test_patch)}",
        parser=f"swebench:{function}",
    )


def make_swesmith_recipe(repo: str, test_files: list[str]) -> Recipe:
    """Return the recipe of a SWE-smith row, whose tests are in `test_files`."""
    _require_package("swesmith")
    from swesmith.profiles import registry

    try:
        profile = registry.get(repo)
    except KeyError:
        raise ValueError(f"repo: the installed swesmith has no profile for {repo}") from None
    if "pytest" not in profile.test_cmd:
        raise ValueError(f"repo: of SWE-smith's repositories, only those that use pytest are read, and {repo} does not")
    return Recipe(command=f"{profile.test_cmd} {shlex.join(test_files)}", parser=f"swesmith:{repo}")


def _format_test_arguments(repo: str, test_patch: str) -> str:
    """Return the shell words that select the tests which `test_patch` changes, as swebench chooses them."""
    from swebench.harness.test_spec.python import get_test_directives

    return shlex.join(get_test_directives({"repo": repo, "test_patch": test_patch}))


def _join_commands(commands: Any) -> str:
    return "\n".join(map(str, commands)) if isinstance(commands, list) else str(commands or "")


def _require_package(name: str) -> None:
    if not find_spec(name):
        raise ConfigError(
            f"these rows' test commands and log parsers are in {name}: install sandgym[swe], or add a column test_cmd"
        )
