#!/bin/sh
# Usage: harbor-venv.sh FOLDER   Makes the environment of `make test-harbor`.
set -eu
cd "$(dirname "$0")/.."

command -v tmux >/dev/null || scripts/system-install.sh tmux
if [ ! -d "$1/lib/python3.12/site-packages/torch" ]; then
    if ! command -v micromamba >/dev/null; then
        echo "THE HARBOR SUITE CANNOT RUN: it needs micromamba, for Python 3.12 with a small build of torch." >&2
        exit 1
    fi
    micromamba create --quiet --yes --prefix "$1" --channel conda-forge python=3.12 pip 'pytorch=2.13.0=cpu_generic*'
fi
install="install --quiet --root-user-action=ignore --no-compile --no-deps"
"$1/bin/python" -m pip $install --requirement scripts/harbor-requirements.txt --editable .
