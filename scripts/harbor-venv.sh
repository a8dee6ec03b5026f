#!/bin/sh
# Usage: harbor-venv.sh FOLDER   Makes the environment of `make test-harbor`. Harbor needs Python 3.12 or newer.
set -eu
cd "$(dirname "$0")/.."

if [ ! -x "$1/bin/python" ]; then
    if python3.12 -c 'import ensurepip' 2>/dev/null; then
        python3.12 -m venv "$1"
    elif command -v micromamba >/dev/null; then
        micromamba create --quiet --yes --prefix "$1" --channel conda-forge python=3.12 pip
    else
        echo "THE HARBOR SUITE CANNOT RUN: it needs python3.12, or micromamba to fetch it." >&2
        exit 1
    fi
fi
# Without sandgym's own requirements, as the suite needs no torch.
"$1/bin/python" -m pip install --quiet --root-user-action=ignore --no-deps --requirement scripts/harbor-requirements.txt --editable .
