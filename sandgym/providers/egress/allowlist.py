"""The entries of a network allowlist, as Harbor tasks write them: names, `*.` patterns, addresses and CIDR ranges."""

import re
from collections.abc import Sequence
from contextlib import suppress
from ipaddress import ip_address, ip_network

HOST_NAME = re.compile(r"([a-z0-9_]([a-z0-9_-]{0,62})\.)*[a-z_]([a-z0-9_-]{0,62})")


def normalize_allowed_hosts(network: str | None, entries: Sequence[str]) -> tuple[str, ...]:
    """Return `entries` in lower case and without final dots. Raise ValueError if they are not an allowlist."""
    if isinstance(entries, str):
        raise ValueError("allowed_hosts must be a list of hosts")
    if entries and network != "allowlist":
        raise ValueError("allowed_hosts goes with network_mode = 'allowlist'")
    return tuple(map(_normalize_entry, entries))


def _normalize_entry(entry: str) -> str:
    host = normalize_host(entry)
    with suppress(ValueError):
        return str(ip_network(host) if "/" in host else ip_address(host))
    if not HOST_NAME.fullmatch(host.removeprefix("*.")):
        raise ValueError(
            f"allowed_hosts: {entry!r:.80} is not a host name, a pattern such as *.example.com, an address or a CIDR "
            "range; leave out any scheme, port or path"
        )
    return host


def normalize_host(host: str) -> str:
    """Return the one spelling of `host` that is compared with entries."""
    return host.strip().lower().rstrip(".")


def is_allowed(host: str, entries: Sequence[str]) -> bool:
    """Return whether `entries` let a normalized `host` through.

    A name is never looked up to compare its address, since a look-up alone can carry data out.
    """
    if HOST_NAME.fullmatch(host):
        return any(host.endswith(entry[1:]) if entry.startswith("*.") else host == entry for entry in entries)
    with suppress(ValueError):
        address = ip_address(host)
        return any(address in ip_network(entry) for entry in entries if not HOST_NAME.fullmatch(entry.lstrip("*.")))
    return False
