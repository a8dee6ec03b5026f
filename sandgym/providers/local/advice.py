"""Names the kind of host, and what its user can do to give sandboxes namespaces."""

import os
from pathlib import Path

APPARMOR_SCRIPT = Path(__file__).with_name("apparmor.sh")
REMOTE_PROVIDERS = (
    "run sandboxes elsewhere, with provider=docker and DOCKER_HOST=ssh://HOST, provider=boat or provider=harbor"
)
# Settings that forbid user namespaces when they are 0, each with a value that does not.
NAMESPACE_SYSCTLS = {"kernel.unprivileged_userns_clone": "1", "user.max_user_namespaces": "15000"}
CONTAINER_FILES = {
    "run/secrets/kubernetes.io": "a Kubernetes pod",
    ".dockerenv": "a Docker container",
    "run/.containerenv": "a Podman container",
    ".singularity.d": "an Apptainer container",
    "run/systemd/container": "a container",
}


def find_container_kind(root: Path = Path("/")) -> str | None:
    """Return the kind of container that this process is in, or None if it seems to be in none."""
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        return "a Kubernetes pod"
    return next((kind for name, kind in CONTAINER_FILES.items() if os.path.exists(root / name)), None)


def describe_host(root: Path = Path("/")) -> str:
    """Say what kind of host this is, and who we are on it."""
    user = "root" if os.geteuid() == 0 else "an ordinary user"
    restriction = ", with AppArmor restricting user namespaces" if _has_apparmor_restriction(root) else ""
    return f"{find_container_kind(root) or 'a Linux machine'}, as {user}{restriction}"


def advise_on_namespaces(root: Path = Path("/")) -> str:
    """Return a cure that this user can apply, on a host that forbids namespaces."""
    if find_container_kind(root):  # its settings, and its host's, are seldom its user's to change
        return REMOTE_PROVIDERS
    if _has_apparmor_restriction(root):
        return f"let sandgym alone use user namespaces, with: sudo sh {APPARMOR_SCRIPT}; or {REMOTE_PROVIDERS}"
    for name, allowing in NAMESPACE_SYSCTLS.items():
        if _read_sysctl(root, name) == "0":
            return f"allow user namespaces with: sudo sysctl -w {name}={allowing}; or {REMOTE_PROVIDERS}"
    return REMOTE_PROVIDERS


def _has_apparmor_restriction(root: Path) -> bool:
    return _read_sysctl(root, "kernel.apparmor_restrict_unprivileged_userns") == "1"


def _read_sysctl(root: Path, name: str) -> str | None:
    path = root / "proc/sys" / name.replace(".", "/")
    return path.read_text().strip() if os.access(path, os.R_OK) else None
