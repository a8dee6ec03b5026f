#!/bin/sh
# Where AppArmor keeps this user from user namespaces, as on Ubuntu 24.04, offers a profile for sandgym alone.
set -eu
installer=$(cd "$(dirname "$0")/.." && pwd)/sandgym/providers/local/apparmor.sh
switch=/proc/sys/kernel/apparmor_restrict_unprivileged_userns

[ "$(cat "$switch" 2>/dev/null)" = 1 ] && [ "$(id -u)" != 0 ] || exit 0
[ ! -x /usr/local/libexec/sandgym-userns ] || exit 0
[ ! -e /.dockerenv ] && [ ! -e /run/.containerenv ] && [ -z "${KUBERNETES_SERVICE_HOST:-}" ] || exit 0 # not ours to change

echo "AppArmor restricts user namespaces here, and local sandboxes need them."
echo "This allows them to your sandgym only, and leaves the restriction on for all else:"
echo "    sudo sh $installer"
[ -t 0 ] || exit 0
printf 'Run it now? [y/N] '
read -r answer
case $answer in [yY]*) sudo sh "$installer" ;; esac
