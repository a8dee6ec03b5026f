"""The client of OpenAI-compatible endpoints, which give text but no tokens, and so cannot train."""
