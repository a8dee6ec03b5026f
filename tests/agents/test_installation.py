"""Installing an agent program. Its commands are not run here: `make test-agents` has real ones."""

import pytest

from sandgym import ConfigError
from sandgym.agents.programs.installation import Installation


async def test_an_installation_whose_last_command_fails_is_not_taken_for_finished(monkeypatch, tmp_path):
    def run(self, command, folder):
        folder.mkdir(exist_ok=True)
        if command[0] == "chmod":
            raise ConfigError("chmod failed")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(Installation, "_list_commands", lambda self, folder: [["create"]])
    monkeypatch.setattr(Installation, "_run", run)
    for _ in range(2):
        with pytest.raises(ConfigError, match="chmod failed"):
            await Installation("program", npm="program@1").install()
