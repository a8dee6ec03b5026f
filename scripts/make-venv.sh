#!/bin/sh
# Usage: make-venv.sh PYTHON   Makes .venv, unless a working one is there.
set -eu

[ -x .venv/bin/pip ] && exit
if ! "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "sandgym needs Python 3.11 or newer. Name one, as in: make PYTHON=python3.12 demo" >&2
    exit 1
fi
# Debian and Ubuntu ship venv's pip as a package of its own.
if ! "$1" -c 'import ensurepip' 2>/dev/null; then
    "$(dirname "$0")/system-install.sh" "$("$1" -c 'import sys; print("python%d.%d-venv" % sys.version_info[:2])')"
fi
"$1" -m venv .venv
