"""mini-swe-agent, which speaks chat completions and has one tool."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

from sandgym.agents.programs.base import ProgramAgent, ProgramSetup
from sandgym.agents.programs.installation import Installation


class MiniSweAgent(ProgramAgent):
    """Runs `mini`. It has no MCP client, so as under Harbor it is told where the task's servers are."""

    installation: ClassVar[Installation] = Installation(
        "mini-swe-agent", requirements=Path(__file__).with_suffix(".txt")
    )
    command: str = (
        '"$SANDGYM_PROGRAM"/bin/python3 -I -m minisweagent.run.mini --yolo --exit-immediately '
        '--model "openai/$OPENAI_MODEL" --task="$SANDGYM_INSTRUCTION$SANDGYM_MCP_SERVERS" "$@"'
    )

    def make_variables(self, setup: ProgramSetup) -> Mapping[str, str]:
        servers = "".join(
            f"\n- {server.name}, over {server.transport}: {server.url or shlex.join([server.command, *server.args])}"
            for server in setup.mcp_servers
        )
        return {
            "SANDGYM_MCP_SERVERS": servers and f"\n\nThese MCP servers are available:{servers}",
            "MSWEA_CONFIGURED": "1",
            "MSWEA_COST_TRACKING": "ignore_errors",
            "MSWEA_GLOBAL_CONFIG_DIR": setup.home,
            "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        }
