"""Anthropic's Claude Code, which speaks Messages. It is proprietary, and its terms apply to whoever installs it."""

import json
from collections.abc import Mapping
from typing import ClassVar

from sandgym.agents.gateway.codecs.base import MODEL
from sandgym.agents.programs.base import ProgramAgent, ProgramSetup
from sandgym.agents.programs.installation import ARCHITECTURE, Installation


class ClaudeCode(ProgramAgent):
    """Runs `claude --print`."""

    installation: ClassVar[Installation] = Installation(
        "claude-code", npm=f"@anthropic-ai/claude-code-linux-{ARCHITECTURE}@2.1.358"
    )
    command: str = (
        '"$SANDGYM_PROGRAM"/program/node_modules/@anthropic-ai/claude-code-*/claude --print '
        '--permission-mode=bypassPermissions --mcp-config="$SANDGYM_HOME/mcp.json" "$@" <<<"$SANDGYM_INSTRUCTION"'
    )

    def make_variables(self, setup: ProgramSetup) -> Mapping[str, str]:
        return {
            **{f"ANTHROPIC_DEFAULT_{size}_MODEL": MODEL for size in ("HAIKU", "SONNET", "OPUS")},
            "CLAUDE_CODE_SUBAGENT_MODEL": MODEL,
            "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(setup.context),
            "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(setup.reply_tokens),
            "CLAUDE_CONFIG_DIR": setup.home,
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "CLAUDE_CODE_DISABLE_EXPERIMENTAL_BETAS": "1",
            "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",
            "IS_SANDBOX": "1",  # or it refuses to skip its permission prompts as root
        }

    def make_files(self, setup: ProgramSetup) -> Mapping[str, str]:
        servers = {
            server.name: {"type": "stdio", "command": server.command, "args": server.args}
            if server.transport == "stdio"
            else {"type": server.transport.removeprefix("streamable-"), "url": server.url, "headers": server.headers}
            for server in setup.mcp_servers
        }
        return {"mcp.json": json.dumps({"mcpServers": servers})}
