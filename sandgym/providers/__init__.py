"""Where commands run."""

PROVIDERS = {"local": "sandgym.providers.local.provider:LocalProvider"}
