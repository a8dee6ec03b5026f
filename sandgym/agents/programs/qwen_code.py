"""Qwen Code, which speaks chat completions."""

import json
from collections.abc import Mapping
from typing import ClassVar

from sandgym.agents.programs.base import ProgramAgent, ProgramSetup
from sandgym.agents.programs.installation import Installation


class QwenCode(ProgramAgent):
    """Runs `qwen --yolo`."""

    installation: ClassVar[Installation] = Installation("qwen-code", npm="@qwen-code/qwen-code@0.24.4")
    command: str = (
        '"$SANDGYM_PROGRAM"/bin/node "$SANDGYM_PROGRAM"/program/node_modules/@qwen-code/qwen-code/cli-entry.js '
        '--yolo --auth-type openai "$@" <<<"$SANDGYM_INSTRUCTION"'
    )

    def make_variables(self, setup: ProgramSetup) -> Mapping[str, str]:
        return {"QWEN_HOME": setup.home, "QWEN_USAGE_STATISTICS_ENABLED": "false"}

    def make_files(self, setup: ProgramSetup) -> Mapping[str, str]:
        servers = {
            server.name: {"command": server.command, "args": server.args}
            if server.transport == "stdio"
            else {"url" if server.transport == "sse" else "httpUrl": server.url, "headers": server.headers}
            for server in setup.mcp_servers
        }
        settings = {
            "general": {"enableAutoUpdate": False},
            "privacy": {"usageStatisticsEnabled": False},
            "memory": {"enableManagedAutoMemory": False},
            "model": {"generationConfig": {"contextWindowSize": setup.context}},
            "mcpServers": servers,
        }
        return {"settings.json": json.dumps(settings)}
