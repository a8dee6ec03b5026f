#!/usr/bin/env bash
# Usage: docker-lab.sh COMMAND...
# Runs COMMAND as root in a network namespace of its own, with a private Docker engine, a registry on loopback, and a
# Debian base image in both. Nothing in there can reach this machine's network or its own Docker.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/sandgym-lab
programs=${SANDGYM_PROGRAMS:-$(dirname "$cache")/sandgym/programs}

if [ "$(id -u)" != 0 ]; then
    echo "The Docker suite needs root, for a private engine and network. Running it with sudo."
    exec sudo env "PATH=$PATH" "HF_HOME=${HF_HOME:-$(dirname "$cache")/huggingface}" \
        "SANDGYM_PROGRAMS=$programs" "$0" "$@"
fi
PATH=$PATH:/usr/sbin:/sbin

prepare() {
    local pair missing=()
    for pair in dockerd:docker.io docker:docker-cli buildah:buildah mmdebstrap:mmdebstrap ip:iproute2 \
        slirp4netns:slirp4netns newuidmap:uidmap docker-registry:docker-registry curl:curl pgrep:procps \
        busybox:busybox-static sshd:openssh-server rootlesskit:rootlesskit; do
        command -v "${pair%:*}" >/dev/null || missing+=("${pair#*:}")
    done
    # Before Debian 13 the client comes with the engine.
    [[ " ${missing[*]} " != *" docker.io "* ]] || apt-cache show docker-cli &>/dev/null || missing=("${missing[@]/docker-cli/}")
    ((${#missing[@]} == 0)) || "$here/system-install.sh" "${missing[@]}"

    if [ ! -f "$cache/base.tar" ]; then
        echo "Making the base image, once."
        mmdebstrap --quiet --variant=apt --include=bash,python3,procps bookworm "$cache/partial.tar"
        mv "$cache/partial.tar" "$cache/base.tar"
    fi
    if ! docker compose version &>/dev/null && [ ! -x "$cache/compose/bin/docker-compose" ]; then
        if command -v micromamba >/dev/null; then
            micromamba create --quiet --yes --prefix "$cache/compose" --channel conda-forge docker-compose=2.39.2
        else
            echo "THE DOCKER SUITE CANNOT RUN: it needs Docker's compose plug-in, or micromamba to fetch it." >&2
            exit 1
        fi
    fi
}

if [ -z "${SANDGYM_LAB:-}" ]; then
    mkdir -p "$cache"
    (flock 9; prepare 9>&-) 9>"$cache/lock" # suites may start side by side
    lab=$(mktemp -d /var/tmp/sandgym-lab.XXXXXX)
    trap 'rm -rf --one-file-system "$lab"' EXIT
    chmod 755 "$lab"
    SANDGYM_LAB=$lab unshare --net --mount "$0" "$@"
    exit
fi

lab=$SANDGYM_LAB
export HF_HOME=${HF_HOME:-$(dirname "$cache")/huggingface} HF_HUB_OFFLINE=1
export DO_NOT_TRACK=1 RAY_USAGE_STATS_ENABLED=0 HARBOR_TELEMETRY=0 LITELLM_LOCAL_MODEL_COST_MAP=True
export DOCKER_HOST=unix://$lab/docker.sock DOCKER_CONFIG=$lab/config XDG_CACHE_HOME=$lab/cache
export CONTAINERS_STORAGE_CONF=$lab/storage.conf
export SANDGYM_LAB_REGISTRY=127.0.0.1:5000 SANDGYM_LAB_OUTSIDE=198.51.100.1
mkdir -p "$DOCKER_CONFIG/cli-plugins" "$XDG_CACHE_HOME/sandgym"
ln -s "$programs" "$XDG_CACHE_HOME/sandgym/" # they were installed where there is a network
echo "{}" >"$DOCKER_CONFIG/config.json"
[ ! -x "$cache/compose/bin/docker-compose" ] || ln -s "$cache/compose/bin/docker-compose" "$DOCKER_CONFIG/cli-plugins/"
printf '[storage]\ndriver = "overlay"\ngraphroot = "%s"\nrunroot = "%s"\n' "$lab/buildah" "$lab/buildah-run" >"$lab/storage.conf"
printf 'version: 0.1\nstorage: {filesystem: {rootdirectory: %s}}\nhttp: {addr: %s}\n' "$lab/registry" "$SANDGYM_LAB_REGISTRY" >"$lab/registry.yml"
# Engines before 23 would otherwise write a key under /etc.
if dockerd --version | grep -q 'version 20\.'; then echo "{\"deprecated-key-path\": \"$lab/key.json\"}"; else echo '{}'; fi >"$lab/daemon.json"

ip link set lo up
ip address add "$SANDGYM_LAB_OUTSIDE/32" dev lo # stands for the world outside
# As a service manager would, this starts the engine again when it ends, which the soak brings about.
keep_engine_up() {
    trap 'kill $!; wait; exit' TERM
    while :; do
        rm -f "$lab/pid"
        dockerd --config-file "$lab/daemon.json" --host "$DOCKER_HOST" --data-root "$lab/data" --exec-root "$lab/run" \
            --pidfile "$lab/pid" &
        wait $! || true
        sleep 2 &
        wait $!
    done
}
keep_engine_up &>"$lab/dockerd.log" &
servers=($!)
docker-registry serve "$lab/registry.yml" &>"$lab/registry.log" &
servers+=($!)
trap 'kill "${servers[@]}"; wait' EXIT

for _ in {1..300}; do docker version &>/dev/null && break || sleep 0.2; done
docker version >/dev/null || { echo "THE DOCKER SUITE CANNOT RUN: the engine did not start." >&2; tail "$lab/dockerd.log" >&2; exit 1; }
docker import --change 'CMD ["bash"]' "$cache/base.tar" "$SANDGYM_LAB_REGISTRY/base" >/dev/null
docker push --quiet "$SANDGYM_LAB_REGISTRY/base" >/dev/null
"$@"
