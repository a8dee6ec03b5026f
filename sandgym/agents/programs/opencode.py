"""OpenCode, which speaks chat completions."""

import json
from collections.abc import Mapping
from typing import ClassVar

from sandgym.agents.gateway.codecs.base import MODEL
from sandgym.agents.programs.base import ProgramAgent, ProgramSetup
from sandgym.agents.programs.installation import ARCHITECTURE, Installation

BUILD = "x64-baseline" if ARCHITECTURE == "x64" else ARCHITECTURE  # which needs no AVX2
DISABLED = "AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS", "PRUNE", "SHARE"


class OpenCode(ProgramAgent):
    """Runs `opencode run`. It is given a title, so that it does not ask the model for one."""

    installation: ClassVar[Installation] = Installation("opencode", npm=f"opencode-linux-{BUILD}@1.19.5")
    command: str = (
        '"$SANDGYM_PROGRAM"/program/node_modules/opencode-*/bin/opencode run --dangerously-skip-permissions '
        '--title task "$@" <<<"$SANDGYM_INSTRUCTION"'
    )

    def make_variables(self, setup: ProgramSetup) -> Mapping[str, str]:
        provider = {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": f"{setup.url}/v1", "apiKey": setup.key, "timeout": False},
            "models": {MODEL: {"limit": {"context": setup.context, "output": setup.reply_tokens}}},
        }
        servers = {
            server.name: {"type": "local", "command": [server.command, *server.args]}
            if server.transport == "stdio"
            else {"type": "remote", "url": server.url, "headers": server.headers, "oauth": False}
            for server in setup.mcp_servers
        }
        config = {
            "model": f"sandgym/{MODEL}",
            "enabled_providers": ["sandgym"],
            "provider": {"sandgym": provider},
            "mcp": servers,
            "snapshot": False,  # a copy of the repository at each step
        }
        return {"OPENCODE_CONFIG_CONTENT": json.dumps(config)} | {f"OPENCODE_DISABLE_{name}": "1" for name in DISABLED}
