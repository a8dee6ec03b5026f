#!/bin/sh
# Usage: sudo sh apparmor.sh [USER]
# Lets one user's sandgym create user namespaces where AppArmor restricts them, as on Ubuntu 24.04 and later.
# It installs a wrapper that only that user may run, and a profile for that file alone. The restriction stays on for
# every other program. To undo it: apparmor_parser --remove on the profile, and delete both files.
set -eu

user=${1:-${SUDO_USER:?name the user who runs sandgym}}
wrapper=/usr/local/libexec/sandgym-userns
profile=/etc/apparmor.d/sandgym-userns

mkdir -p "${wrapper%/*}"
printf '#!/bin/sh\nexec "$@"\n' >"$wrapper"
chown "$user" "$wrapper"
chmod 500 "$wrapper"
cat >"$profile" <<PROFILE
abi <abi/4.0>,

profile sandgym-userns $wrapper flags=(unconfined) {
  userns,
}
PROFILE
apparmor_parser --replace "$profile" || { rm "$wrapper" "$profile"; exit 1; }
echo "Installed $profile and $wrapper, for $user."
