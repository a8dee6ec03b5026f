#!/bin/sh
# Usage: offline.sh COMMAND...   Runs COMMAND in a network namespace that has only loopback, with telemetry off.
set -eu
PATH=$PATH:/usr/sbin:/sbin
command -v ip >/dev/null || "$(dirname "$0")/system-install.sh" iproute2

export SANDGYM_OFFLINE=1 HF_HUB_OFFLINE=1 DO_NOT_TRACK=1 VLLM_NO_USAGE_STATS=1 RAY_USAGE_STATS_ENABLED=0
inside='ip link set lo up && exec "$@"'
[ "$(id -u)" != 0 ] || exec unshare --net sh -c "$inside" sh "$@"
echo "A network namespace needs root. Making one with sudo, and running in it as $(id -un)."
exec sudo --preserve-env env "PATH=$PATH" unshare --net sh -c "$inside" sh \
    setpriv --reuid "$(id -u)" --regid "$(id -g)" --init-groups "$@"
