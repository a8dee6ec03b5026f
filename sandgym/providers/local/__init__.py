"""Sandboxes on this machine, in Linux namespaces or a chroot, with no daemon."""
