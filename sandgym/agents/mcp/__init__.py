"""A task's MCP servers, and the client through which the `tools` agent calls them."""
