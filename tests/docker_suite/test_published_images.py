"""Images as people publish them, and many of them at once."""

import asyncio
import secrets
import shutil
import subprocess
from contextlib import AsyncExitStack

import pytest
from helpers import DONE_TEST, REWARD, cli, write_task
from lab import ALIASES, IMAGES, docker
from packaging.version import Version

import sandgym
from sandgym import SandboxSpec
from sandgym.providers.images.config import ImageConfig
from sandgym.providers.local.provider import LocalProvider

pytestmark = pytest.mark.docker
on_both = pytest.mark.parametrize("provider", ["local", "docker"])


def image_task(folder, steps="", base="debian:12", **options):
    dockerfile = f"FROM {base}\nENV SALT={secrets.token_hex(8)}\n{steps}\nWORKDIR /w\n"
    return write_task(folder, Dockerfile=dockerfile, **options)


def run(task, provider, agent="oracle", **settings):
    return sandgym.run(task, agent=agent, provider=provider, **{"images": IMAGES, "retries": 0, **settings})


def megabytes(folder):
    return int(subprocess.check_output(["du", "-sm", folder]).split()[0])


@on_both
def test_the_agent_gets_both_bashrc_and_the_images_path(provider, tmp_path):
    bashrc = r"""RUN printf '[ -z "$PS1" ] && return\necho noise\nexport PATH=/conda:$PATH\n' >/root/.bashrc"""
    solution = '[[ $PATH == /conda:/image:* ]] && touch done; echo "export PLANTED=1" >>~/.bashrc'
    test = DONE_TEST + 'echo "$PLANTED"'
    task = image_task(tmp_path / "t", f"ENV PATH=/image:$PATH\n{bashrc}", solution=solution, test=test)
    [episode] = run(task, provider)
    assert (episode.reward, episode.turns[0].observation, episode.grader_output) == (1, "", "\n")


@on_both
@pytest.mark.parametrize("entrypoint", ['["/bin/bash"]', '["tail", "-f", "/dev/null"]', "sleep infinity", '["true"]'])
def test_an_entrypoint_that_takes_no_command_does_no_harm(provider, entrypoint, tmp_path):
    assert run(image_task(tmp_path / "t", f"ENTRYPOINT {entrypoint}"), provider)[0].reward == 1


@on_both
def test_a_busybox_image_runs_as_its_user_or_is_told_that_it_needs_bash(provider, tmp_path):
    users = "root:x:0:0::/root:/bin/sh\\ndev:x:1000:1000::/tmp:/bin/sh\\n"
    steps = f"""COPY busybox /bin/busybox
        RUN ["/bin/busybox", "--install", "-s", "/bin"]
        RUN mkdir -p -m 777 /w /tmp /etc && printf '{users}' >/etc/passwd && echo dev:x:1000: >/etc/group
    """
    with_bash = "COPY --from=debian:12 /usr/bin/bash /bin/\nCOPY --from=debian:12 /usr/lib/*-linux-gnu/libtinfo.so.6 "
    with_bash += "/usr/lib/*-linux-gnu/libc.so.6 /usr/lib/*-linux-gnu/ld-linux* /lib64/\nENV LD_LIBRARY_PATH=/lib64\n"
    with open(shutil.which("busybox"), "rb") as file:
        options = {"base": "scratch", "busybox": file.read(), "solution": "[ $(id -un) = dev ] && touch done"}
    tasks = [image_task(tmp_path / "a", f"{steps}{with_bash}USER dev", **options)]
    tasks.append(image_task(tmp_path / "b", steps, **options))
    for task in tasks:
        (task / "environment/busybox").chmod(0o755)
    works, lacks_bash = run(tasks, provider)
    assert works.reward == 1, works.reason
    assert lacks_bash.reward is None and "has no bash" in lacks_bash.reason


def can_copy_heredocs(provider):
    if provider == "docker":
        return subprocess.run(["docker", "buildx", "version"], capture_output=True).returncode == 0
    version = subprocess.check_output(["buildah", "--version"], text=True).split()[2]
    return Version(version) >= Version("1.33")


@on_both
def test_a_heredoc_builds_or_names_a_builder_that_can(provider, tmp_path):
    [episode] = run(image_task(tmp_path / "t", "COPY <<EOF /w/done\nEOF"), provider, "nop")
    if can_copy_heredocs(provider):
        assert episode.reward == 1, episode.reason
    else:
        assert episode.reward is None and "docker-buildx" in episode.reason


RUN_HEREDOCS = """
RUN cat >/a <<'ONE' && \\
    cat >/b <<-TWO
FROM $HOME "é" \\
# kept
ONE
\t$((1 + 1))
\tTWO
RUN <<EOF
#!/usr/bin/python3
open("/c", "w").write("$3\\n")
EOF
SHELL ["/bin/bash", "-c"]
RUN <<EOF
[[ -s /c ]] && echo 4 >/d
EOF
"""


@on_both
def test_heredocs_in_run_build_on_any_builder(provider, tmp_path):
    [episode] = run(image_task(tmp_path / "t", RUN_HEREDOCS, solution="cat /a /b /c /d"), provider)
    assert [turn.observation for turn in episode.turns] == ['FROM $HOME "é" \\\n# kept\n2\n$3\n4\n'], episode.reason


def test_tests_of_a_server_that_docker_kills_name_the_setting(tmp_path):
    solution = "python3 -m http.server &>/dev/null & until (: </dev/tcp/127.0.0.1/8000); do sleep 0.1; done"
    options = {"solution": solution, "test": f"#!/bin/bash\n(: </dev/tcp/127.0.0.1/8000); echo $((!$?)) >{REWARD}"}
    [episode] = run(write_task(tmp_path / "t", **options), "docker")
    assert episode.reward is None and "keep_processes = true" in episode.reason
    assert run(write_task(tmp_path / "u", "[metadata.sandgym]\nkeep_processes = true", **options), "docker")[0].solved


@on_both
def test_a_failed_build_says_its_cause_once_leaves_nothing_and_costs_only_its_tasks(provider, tmp_path):
    def list_leftovers():
        if provider == "docker":
            return docker("images", "-q", "--filter", "dangling=true"), docker("ps", "-aq")
        commands = ["images", "-q", "--filter", "dangling=true"], ["containers", "-q"]
        return [subprocess.check_output(["buildah", *command]) for command in commands]

    image_task(tmp_path / "set/a", "RUN touch /first\nRUN echo no such $((6*7)); false")
    image_task(tmp_path / "set/b")
    before = list_leftovers()
    result = cli(
        "run", "set", "--agent", "oracle", "-n", 4, "--provider", provider, "--out", "o", ALIASES, "max_aborts=2"
    )
    assert result.returncode == 0 and result.stderr.count("no such 42") == 1, result.stderr
    episodes = sorted(sandgym.RunFolder.open("o").episodes(), key=lambda episode: episode.task)
    assert [episode.reward for episode in episodes] == [None] * 4 + [1] * 4
    assert list_leftovers() == before


def test_build_time_is_booked_to_the_sandbox(tmp_path):
    task = image_task(tmp_path / "t", "RUN sleep 3", test=f"{DONE_TEST}true || pip install pytest")
    [episode] = run(task, "local")
    assert episode.timings["sandbox"] > 3 > episode.timings["grading"]


def test_steps_build_where_the_container_runtime_does_not_work(tmp_path, monkeypatch):
    runtime = tmp_path / "crun"
    runtime.write_text("#!/bin/sh\necho cgroups in hybrid mode not supported >&2; exit 1")
    runtime.chmod(0o755)
    monkeypatch.setenv("BUILDAH_RUNTIME", str(runtime))
    result = cli("run", image_task(tmp_path / "t", "RUN true"), "--agent", "oracle", "--provider", "local", ALIASES)
    assert result.returncode == 0 and result.stderr.count("chroot isolation") == 1, result.stderr
    report = cli("doctor").stdout
    assert "buildah built one, with chroot isolation" in report and "docker built one, with container" in report


@pytest.mark.parametrize("builder", ["buildah", "docker"])
def test_what_a_layer_deletes_is_gone(builder, tmp_path):
    steps = "RUN mkdir /d && touch /d/old /gone\nRUN rm -r /d /gone && mkdir /d && touch /d/new"
    task = image_task(tmp_path / "t", steps, solution="[[ $(ls -A /d) == new && ! -e /gone ]] && touch done")
    assert run(task, "local", images={**IMAGES, "builder": builder})[0].reward == 1


async def test_images_share_layers_and_the_least_recently_used_idle_one_is_evicted(tmp_path, own_cache):
    def list_stored():
        sources = [path.read_text() for path in store.glob("*/source")]
        return [name for name, spec in specs.items() if str(spec.build) in sources]

    store = tmp_path / "cache/sandgym/images"
    steps = "RUN head -c 20M /dev/urandom >/own"
    specs = {name: SandboxSpec(build=image_task(tmp_path / name, steps) / "environment") for name in "abcd"}
    unlimited = LocalProvider(ImageConfig(**IMAGES))
    await unlimited.fetch_image(specs["a"])
    first_size = megabytes(store)
    provider = LocalProvider(ImageConfig(**IMAGES, disk_gb=(first_size + 50) * 2**20 / 1e9))
    async with AsyncExitStack() as stack:
        oldest = await stack.enter_async_context(provider.open(specs["a"]))
        for name in "bcbd":
            await provider.fetch_image(specs[name])
        assert list_stored() == ["a", "b", "d"] and megabytes(store) < first_size + 50
        assert (await oldest.exec("wc -c </own")).output == f"{20 * 2**20}\n"
    async with provider.open(specs["c"]) as evicted:
        assert (await evicted.exec("test -s /own")).exit_code == 0
    await asyncio.gather(provider.close(), unlimited.close())


def test_training_goes_on_without_a_broken_image_and_fetches_ahead(tmp_path, tiny_folder, monkeypatch):
    for name in "abc":
        image_task(tmp_path / "set" / name)
    image_task(tmp_path / "set/broken", "RUN false")
    events = []
    fetch_image, open_sandbox = LocalProvider.fetch_image, LocalProvider.open
    monkeypatch.setattr(LocalProvider, "fetch_image", lambda *call: events.append(call[1].build) or fetch_image(*call))
    monkeypatch.setattr(LocalProvider, "open", lambda *call: events.append(call[1].has_image) or open_sandbox(*call))
    settings = {"steps": 4, "groups_per_step": 1, "group_size": 2, "max_refills": 0, "eval": {"tasks": "hello"}}
    limits = {"turns": 1, "tokens_per_turn": 2}
    folder = sandgym.train(tasks="set", model=str(tiny_folder), images=IMAGES, limits=limits, **settings)
    assert [line["aborted"] for line in folder.metrics()[1:]] == [0] * 4
    assert sum(line.get("draws_skipped", 0) for line in folder.metrics()) >= 1
    assert len(set(events[: events.index(True)]) - {None, False}) >= 2  # before the first image's sandbox opened
