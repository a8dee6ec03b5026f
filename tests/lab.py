"""What `make test-docker` provides: a private engine, a registry with a base image, and a stand-in for the outside."""

import os
import subprocess

REGISTRY = os.environ.get("SANDGYM_LAB_REGISTRY")
OUTSIDE = os.environ.get("SANDGYM_LAB_OUTSIDE")
IMAGES = {"aliases": {"debian:12": f"{REGISTRY}/base"}, "default": "debian:12"}
ALIASES = f"images.aliases={{'debian:12': '{REGISTRY}/base'}}"


def docker(*arguments):
    return subprocess.check_output(["docker", *arguments], text=True).split()


def things_of(pid, stopped=True):
    """The containers, networks and volumes that a process made."""
    owner = "--format", '{{.Label "sandgym-owner"}}'
    labels = docker("ps", *(["--all"] if stopped else []), *owner)
    if stopped:
        labels += docker("network", "ls", *owner) + docker("volume", "ls", *owner)
    return [label for label in labels if f".{pid}." in label]
