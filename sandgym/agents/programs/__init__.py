"""Agent programs by name. Each is installed once on the host, and mounted read-only in any task's sandbox."""
