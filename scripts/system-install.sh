#!/bin/sh
# Usage: system-install.sh PACKAGE...   Installs with the system's package manager, and says so first.
set -eu

if command -v apt-get >/dev/null; then
    install="apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $*"
elif command -v dnf >/dev/null; then
    install="dnf install -y $*"
elif command -v pacman >/dev/null; then
    install="pacman -S --needed --noconfirm $*"
elif command -v zypper >/dev/null; then
    install="zypper --non-interactive install $*"
elif command -v apk >/dev/null; then
    install="apk add $*"
else
    echo "No known package manager here. Install $*, then run this again." >&2
    exit 1
fi

# Suites that start together must take turns at the package manager.
if command -v flock >/dev/null; then exec 9<"$0" && flock 9; fi

if [ "$(id -u)" = 0 ]; then
    echo "sandgym needs $*. Running: $install"
    sh -c "$install"
elif command -v sudo >/dev/null; then
    echo "sandgym needs $*. Running with sudo, which may ask for your password: $install"
    sudo sh -c "$install"
else
    echo "sandgym needs $*, and there is no sudo here. As root, run: $install" >&2
    exit 1
fi
