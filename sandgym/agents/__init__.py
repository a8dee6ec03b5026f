"""Agents: the loops that turn a model's replies into actions in an environment."""

MIX = "mix"  # the name that a list of agents has in a config

# The built-in agents by name. Each is imported only when it is used. These first ones run their commands by themselves.
PROGRAM_AGENTS = {
    "external": "sandgym.agents.external:ExternalAgent",
    "codex": "sandgym.agents.programs.codex:Codex",
    "opencode": "sandgym.agents.programs.opencode:OpenCode",
    "claude-code": "sandgym.agents.programs.claude_code:ClaudeCode",
    "qwen-code": "sandgym.agents.programs.qwen_code:QwenCode",
    "mini-swe-agent": "sandgym.agents.programs.mini_swe_agent:MiniSweAgent",
    "openhands": "sandgym.agents.programs.openhands:OpenHands",
    "terminus-2": "sandgym.harbor.agents:Terminus2",
}
AGENTS = {
    "bash": "sandgym.agents.bash:BashAgent",
    "tools": "sandgym.agents.tools:ToolsAgent",
    **PROGRAM_AGENTS,
    "oracle": "sandgym.agents.scripted:OracleAgent",
    "nop": "sandgym.agents.scripted:NopAgent",
    "script": "sandgym.agents.scripted:ScriptAgent",
}
