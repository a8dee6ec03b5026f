"""OpenHands' SDK, which speaks chat completions."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

from sandgym.agents.gateway.codecs.base import MODEL
from sandgym.agents.programs.base import ProgramAgent, ProgramSetup
from sandgym.agents.programs.installation import Installation

# The SDK has no command of its own.
RUNNER = """\
import json, os
from openhands.sdk import LLM, Conversation
from openhands.sdk.agent import Agent
from openhands.tools.preset.default import get_default_condenser, get_default_tools

llm = LLM(**json.loads(os.environ["SANDGYM_LLM"]))
agent = Agent(
    llm=llm,
    tools=get_default_tools(enable_browser=False),
    condenser=get_default_condenser(llm.model_copy(update={"usage_id": "condenser"})),
    mcp_config=json.loads(os.environ["SANDGYM_MCP_SERVERS"]),
)
conversation = Conversation(agent, workspace=os.getcwd(), max_iteration_per_run=10**6, visualizer=None)
conversation.send_message(os.environ["SANDGYM_INSTRUCTION"])
conversation.run()
"""


class OpenHands(ProgramAgent):
    """Runs the SDK's default agent, without a browser."""

    installation: ClassVar[Installation] = Installation("openhands", requirements=Path(__file__).with_suffix(".txt"))
    command: str = '"$SANDGYM_PROGRAM"/bin/python3 -I "$SANDGYM_HOME"/run.py "$@"'

    def make_variables(self, setup: ProgramSetup) -> Mapping[str, str]:
        llm = {"model": f"openai/{MODEL}", "base_url": f"{setup.url}/v1", "api_key": setup.key, "timeout": 3600}
        servers = {
            server.name: {"command": server.command, "args": server.args}
            if server.transport == "stdio"
            else {"transport": server.transport, "url": server.url, "headers": server.headers}
            for server in setup.mcp_servers
        }
        return {
            "SANDGYM_LLM": json.dumps(llm),
            "SANDGYM_MCP_SERVERS": json.dumps(servers),
            "OPENHANDS_SUPPRESS_BANNER": "1",
            "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        }

    def make_files(self, setup: ProgramSetup) -> Mapping[str, str]:
        return {"run.py": RUNNER}
