"""Who acts."""

AGENTS = {
    "bash": "sandgym.agents.bash:BashAgent",
    "oracle": "sandgym.agents.scripted:OracleAgent",
    "nop": "sandgym.agents.scripted:NopAgent",
    "script": "sandgym.agents.scripted:ScriptAgent",
}
