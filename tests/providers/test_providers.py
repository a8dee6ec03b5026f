"""Which provider a task gets, and what its image is named."""

import asyncio
import logging
import re
from pathlib import Path

import pytest
from helpers import cli, write_task

import sandgym
from sandgym import ConfigError, SandboxSpec, plugins
from sandgym.providers.images.config import ImageConfig
from sandgym.providers.images.dockerfile import apply_aliases
from sandgym.providers.images.spec import make_image_spec
from sandgym.providers.local.provider import LocalProvider
from sandgym.providers.router import Router
from sandgym.utils.aio import Once


class Marked(LocalProvider):
    opened = 0

    def open(self, spec):
        Marked.opened += bool(spec.hidden)
        return super().open(spec)


@pytest.mark.parametrize(
    ("config", "task", "variable", "marked"),
    [(None, None, None, 0), (None, None, "marked", 1), (None, "marked", "boat", 1), ("local", "marked", "marked", 0)],
)
def test_the_config_wins_then_the_task_then_the_variable(tmp_path, monkeypatch, caplog, config, task, variable, marked):
    caplog.set_level(logging.INFO, "sandgym")
    monkeypatch.setattr(plugins, "registered", lambda group: {"marked": "test_providers:Marked"})
    monkeypatch.setattr(Marked, "opened", 0)
    monkeypatch.setenv("HARBOR_ENV_TYPE", variable or "")
    folder = write_task(tmp_path / "t", f'[metadata.sandgym]\nprovider = "{task}"' if task else "")
    assert sandgym.run(folder, agent="oracle", provider=config)[0].solved
    assert Marked.opened == marked and ("using the" in caplog.text) == (config is None)


def test_a_task_cannot_name_code_to_import(tmp_path):
    with pytest.raises(ConfigError, match="none is registered"):
        sandgym.run(write_task(tmp_path / "t", '[metadata.sandgym]\nprovider = "test_providers:Marked"'), agent="nop")


def test_with_no_provider_that_can_both_reasons_are_given(tmp_path):
    result = cli("run", write_task(tmp_path / "t", "[agent]\nuser = 'bob'"), "--agent", "nop")
    assert result.returncode == 2 and "local: this provider has no user" in result.stderr
    assert "docker: no Docker engine" in result.stderr or "docker: the docker provider" in result.stderr
    result = cli("run", "hello", "--agent", "nop", "--provider", "docker")
    assert result.returncode == 2 and len(result.stderr.splitlines()) == 1


@pytest.mark.parametrize("need", [{"keep_processes": True}, {"mounts": {"/data": Path("/usr")}}])
async def test_an_earlier_task_does_not_choose_for_one_that_needs_more(monkeypatch, need):
    async def refuse_the_need(self, spec):
        if spec != SandboxSpec():
            raise ConfigError("it needs more")
        return []

    monkeypatch.setattr(LocalProvider, "check", refuse_the_need)
    router = Router(None, ImageConfig())
    await router.check(SandboxSpec())
    with pytest.raises(ConfigError, match=r"local: it needs more\. docker:"):
        await router.check(SandboxSpec(**need))
    await router.close()


def test_every_verb_that_the_harbor_provider_sends_is_a_method_of_its_host():
    # Read as text, since host.py imports Harbor.
    folder = Path(sandgym.__file__).parent / "providers/harbor"
    callers = (folder / "provider.py").read_text() + (folder / "shell.py").read_text()
    verbs = set(re.findall(r'client\.call\(\s*"(\w+)"', callers))
    methods = set(re.findall(r"async def (\w+)\(self", (folder / "host.py").read_text()))
    assert "start" in verbs and verbs <= methods


def test_aliases_replace_base_images_and_nothing_else():
    dockerfile = "from --platform=x a:1 AS b\nFROM b\nCOPY --from=os:latest / /\nRUN <<E\nfrom a import a:1\nE\n"
    expected = "from --platform=x m/a AS b\nFROM b\nCOPY --from=m/os / /\nRUN <<E\nfrom a import a:1\nE\n"
    assert apply_aliases(dockerfile, {"a:1": "m/a", "os": "m/os"}) == expected


def test_an_images_key_follows_its_content_and_not_its_place(tmp_path):
    def key(name, platform="linux/amd64", aliases=None, **files):
        folder = write_task(tmp_path / name, **{"Dockerfile": "FROM a", **files}) / "environment"
        return make_image_spec(SandboxSpec(build=folder), ImageConfig(aliases=aliases or {}), platform).key

    assert key("first", x="1") == key("second", x="1", aliases={"unused": "b"})
    others = key("a", x="2"), key("b", y="1"), key("c", "linux/arm64", x="1"), key("d", aliases={"a": "b"}, x="1")
    assert len({key("first", x="1"), *others}) == 5


async def test_shared_work_survives_a_cancelled_caller_and_a_failure_is_tried_again():
    once, calls = Once(), []

    async def work():
        calls.append(1)
        await asyncio.sleep(0.01)
        return 1 / (len(calls) - 1)

    results = await asyncio.gather(once.get("k", work), once.get("k", work), return_exceptions=True)
    assert [type(result) for result in results] == [ZeroDivisionError] * 2
    first, second = (asyncio.create_task(once.get("k", work)) for _ in "ab")
    await asyncio.sleep(0)
    first.cancel()
    assert (await second, await once.get("k", work), len(calls)) == (1, 1, 2)
