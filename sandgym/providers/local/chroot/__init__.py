"""Local sandboxes on a host that forbids namespaces, such as a rented container."""
