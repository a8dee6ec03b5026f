"""Network allowlists. Such a sandbox has only loopback, where a port leads to a proxy on the host."""
