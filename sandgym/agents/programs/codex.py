"""OpenAI's Codex, which speaks Responses."""

import json
from collections.abc import Mapping
from typing import Any, ClassVar

from sandgym.agents.gateway.codecs.base import MODEL
from sandgym.agents.programs.base import ProgramAgent, ProgramSetup
from sandgym.agents.programs.installation import ARCHITECTURE, Installation


class Codex(ProgramAgent):
    """Runs `codex exec`."""

    installation: ClassVar[Installation] = Installation("codex", npm=f"@openai/codex@0.177.3-linux-{ARCHITECTURE}")
    mcp_transports: ClassVar[tuple[str, ...]] = "stdio", "streamable-http"
    command: str = (
        '"$SANDGYM_PROGRAM"/program/node_modules/@openai/codex/vendor/*/bin/codex exec --skip-git-repo-check '
        '--dangerously-bypass-approvals-and-sandbox "$@" - <<<"$SANDGYM_INSTRUCTION"'
    )

    def make_variables(self, setup: ProgramSetup) -> Mapping[str, str]:
        return {"CODEX_HOME": setup.home}

    def make_files(self, setup: ProgramSetup) -> Mapping[str, str]:
        provider = {"name": "sandgym", "base_url": f"{setup.url}/v1", "env_key": "OPENAI_API_KEY"}
        servers = {
            server.name: {"command": server.command, "args": server.args, "required": True}
            if server.transport == "stdio"
            else {"url": server.url, "http_headers": server.headers, "required": True}
            for server in setup.mcp_servers
        }
        config = {
            "model": MODEL,
            "model_provider": "sandgym",
            "model_providers": {"sandgym": provider | {"supports_websockets": False}},
            "model_context_window": setup.context,
            "model_auto_compact_token_limit": setup.context * 4 // 5,
            "mcp_servers": servers,
            "web_search": "disabled",
            "check_for_update_on_startup": False,
            "analytics": {"enabled": False},
            "feedback": {"enabled": False},
            "features": {"plugins": False, "apps": False},  # which it would download
        }
        return {"config.toml": "".join(f"{name} = {_to_toml(value)}\n" for name, value in config.items())}


def _to_toml(value: Any) -> str:
    """Write a table inline. All else here is the same in TOML as in JSON."""
    if not isinstance(value, Mapping):
        return json.dumps(value, ensure_ascii=False)
    return "{" + ", ".join(f"{_to_toml(name)} = {_to_toml(item)}" for name, item in value.items()) + "}"
