"""A model endpoint for one episode's agent program, which records what the policy samples for it.

program -> relay (in the sandbox) -> one stream -> server -> a codec -> session -> Chat
"""
