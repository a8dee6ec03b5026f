"""Runs the launcher, or with the argument `probe` tries whether namespaces work. Start it by its path."""

import os
import sys

# An empty package stands in for sandgym, whose own imports would slow this start and enlarge every fork.
package = sys.modules["sandgym"] = type(sys)("sandgym")
package.__path__ = [os.path.abspath(f"{__file__}/../../../..")]
# Likewise the C modules stand in for their wrappers, which bring in `enum`. So a socket here is no context manager.
for name in ("signal", "socket"):
    sys.modules[name] = __import__(f"_{name}")

from sandgym.providers.local.runtime import launcher  # noqa: E402

if sys.argv[1:] == ["probe"]:
    launcher.probe_namespaces()
else:
    launcher.main()
