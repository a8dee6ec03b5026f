"""The run viewer: what it shows, its page, and its server."""
