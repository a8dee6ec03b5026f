"""What sandgym makes of each kind of host, and the cure that it offers there."""

import os
import subprocess
from contextlib import AsyncExitStack, nullcontext
from dataclasses import replace

import pytest
from helpers import write_files

from sandgym.errors import ConfigError, ProviderError
from sandgym.providers.base import ROOT_USERS, SandboxSpec
from sandgym.providers.images.builders import Image
from sandgym.providers.images.config import ImageConfig
from sandgym.providers.local import id_map
from sandgym.providers.local import provider as local
from sandgym.providers.local.advice import APPARMOR_SCRIPT, advise_on_namespaces, describe_host
from sandgym.providers.local.host import APPARMOR_WRAPPER, inspect_host
from sandgym.providers.local.images.layers import Layers
from sandgym.providers.local.namespaces import NamespaceProvider

UBUNTU = {"proc/sys/kernel/apparmor_restrict_unprivileged_userns": "1\n"}


@pytest.fixture(autouse=True)
def outside_kubernetes(monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)


@pytest.mark.parametrize(
    ("files", "kind", "cure"),
    [
        (UBUNTU, "AppArmor", f"sudo sh {APPARMOR_SCRIPT}"),
        ({"proc/sys/user/max_user_namespaces": "0\n"}, "a Linux machine", "sysctl -w user.max_user_namespaces="),
        ({**UBUNTU, ".dockerenv": ""}, "a Docker container", "provider=boat"),
        ({**UBUNTU, "run/secrets/kubernetes.io/token": ""}, "a Kubernetes pod", "DOCKER_HOST=ssh://"),
    ],
)
def test_each_host_is_named_with_a_cure_that_its_user_can_apply(tmp_path, files, kind, cure):
    write_files(tmp_path, files)
    advice = advise_on_namespaces(tmp_path)
    assert kind in describe_host(tmp_path) and cure in advice
    assert "apparmor_restrict" not in advice and "privileged" not in advice
    assert ("sudo" in advice) == ("container" not in kind and "pod" not in kind)


@pytest.mark.parametrize(
    ("namespaces", "chroot", "wanted", "chosen"),
    [
        (None, None, "auto", "namespaces"),
        ("forbidden", None, "auto", "chroot"),
        (None, None, "chroot", "chroot"),
        ("forbidden", None, "namespaces", None),
        ("forbidden", "it needs root", "auto", None),
    ],
)
def test_the_strongest_isolation_is_chosen_or_none(monkeypatch, namespaces, chroot, wanted, chosen):
    host = replace(inspect_host(), namespace_problem=namespaces, chroot_problem=chroot)
    monkeypatch.setattr(local, "inspect_host", lambda: host)
    if chosen:
        assert local.LocalProvider(isolation=wanted).isolation == chosen
    else:
        with pytest.raises(ConfigError, match=r"no namespaces, as forbidden.*provider=harbor"):
            local.LocalProvider(isolation=wanted)


def test_an_unknown_isolation_is_refused():
    with pytest.raises(ConfigError, match=r"provider\.isolation"):
        local.LocalProvider(isolation="none")


@pytest.mark.parametrize(
    ("own_map", "can_set_ids", "root_uid"),
    [
        ([(0, 0, 2**32 - 1)], True, id_map.FIRST_ID),
        ([(0, 0, 2**32 - 1)], False, None),
        ([(0, 1000, 1), (1, 100_000, 65536)], True, 1),  # a rootless container
        ([(0, 1000, 1)], True, 0),  # where 0 is an ordinary user of the host's
    ],
)
def test_a_sandboxs_root_is_never_the_real_one(monkeypatch, own_map, can_set_ids, root_uid):
    monkeypatch.setattr(id_map, "_read_ranges", lambda kind: own_map)
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    chosen = id_map.choose_id_map(can_set_ids=can_set_ids)
    assert (chosen and chosen.root_ids[0]) == root_uid


@pytest.mark.parametrize("user", ["", *ROOT_USERS, "nobody"])
async def test_with_no_subordinate_ids_an_images_user_must_be_root_in_some_spelling(monkeypatch, user):
    monkeypatch.setattr(Layers, "overlay", lambda *_: nullcontext("started"))
    one_id = ((0, 1000, 1),)
    provider = NamespaceProvider(replace(inspect_host(), id_map=id_map.IdMap(one_id, one_id)), ImageConfig())
    starting = provider._start_init(SandboxSpec(image="a"), Image("a", {}, "/", user, []), None, AsyncExitStack())
    if user == "nobody":
        with pytest.raises(ProviderError, match="needs subordinate ids"):
            await starting
    else:
        assert await starting == "started"


@pytest.mark.skipif(os.geteuid() != 0, reason="it mounts over the folders that the script writes to")
def test_the_apparmor_script_installs_a_wrapper_for_one_user_and_a_profile_for_that_file(tmp_path):
    """With a stand-in for the parser, since the profile needs AppArmor 4 and Ubuntu's kernel."""
    write_files(tmp_path, {"bin/apparmor_parser": '#!/bin/sh\ncat "$2"\n'})
    (tmp_path / "bin/apparmor_parser").chmod(0o755)
    script = f"""
        cp /etc/passwd . && mount -t tmpfs none /etc && cp passwd /etc && mkdir /etc/apparmor.d
        mount -t tmpfs none /usr/local
        PATH={tmp_path}/bin:$PATH sh {APPARMOR_SCRIPT} nobody
        stat -c '%U %a' {APPARMOR_WRAPPER}; {APPARMOR_WRAPPER} echo runs its arguments
    """
    printed = subprocess.check_output(["unshare", "--mount", "sh", "-ec", script], text=True)
    assert f"profile sandgym-userns {APPARMOR_WRAPPER} flags=(unconfined) {{\n  userns,\n}}" in printed
    assert printed.endswith("nobody 500\nruns its arguments\n")
