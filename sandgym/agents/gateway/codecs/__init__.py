"""The gateway's protocols. Each codec reads a request into messages, and writes a reply in that protocol's form."""
