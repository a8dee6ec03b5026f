"""Installs the named agent programs ahead, for a run that has no network. Usage: install_programs.py NAME..."""

import asyncio
import sys

from sandgym import plugins
from sandgym.agents import AGENTS

for name in sys.argv[1:]:
    asyncio.run(plugins.load(AGENTS[name])().install_program())
