"""The `sandgym` program: sets up the process, runs a command, and turns its errors into exit statuses."""

import gc
import io
import logging
import os
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version

from cyclopts import App, CycloptsError, Parameter

from sandgym.cli.audit import audit
from sandgym.cli.compare import compare
from sandgym.cli.diagnose import diagnose
from sandgym.cli.doctor import doctor
from sandgym.cli.export import export
from sandgym.cli.images import images
from sandgym.cli.merge import merge
from sandgym.cli.run import run
from sandgym.cli.sweep import sweep
from sandgym.cli.tasks import tasks
from sandgym.cli.trace import trace
from sandgym.cli.train import train
from sandgym.cli.view import view
from sandgym.errors import ConfigError, SandgymError
from sandgym.utils.python_files import loading_files_once
from sandgym.utils.redaction import redact
from sandgym.utils.terminal import escape_controls

app = App(
    name="sandgym",
    help="Run agents on tasks in sandboxes, and train language models on the results.",
    version=lambda: version("sandgym"),
    default_parameter=Parameter(negative=()),
    result_action="return_value",
)
for command in (run, train, view, compare, diagnose, trace, export, merge, audit, tasks, images, sweep, doctor):
    app.command(command)


class _StderrHandler(logging.Handler):
    """Prints log records on whatever `sys.stderr` is at the time, which a progress bar redirects."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        _print_to_stderr(prefix + record.getMessage())


def _print_to_stderr(message: str) -> None:
    print(escape_controls(redact(message)), file=sys.stderr)


def main() -> None:
    """Run the command in `sys.argv`, and exit with its status."""
    gc.set_threshold(50_000)  # at the default, a tenth of the start-up time goes on searching imports for cycles
    if isinstance(sys.stdout, io.TextIOWrapper):  # a task's name may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    # A shell starts background jobs with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    logger = logging.getLogger("sandgym")
    logger.addHandler(_StderrHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False  # or a library that sets up logging would print each message twice
    status = run_command(sys.argv[1:])
    gc.freeze()  # or the interpreter would search every module for cycles as it exits
    sys.exit(status)


def run_command(argv: Sequence[str]) -> int:
    """Parse and run a command line, print any expected error, and return the exit status."""
    try:
        command, arguments, _ = app.parse_args(argv, exit_on_error=False, print_error=False)
        with loading_files_once():
            return command(*arguments.args, **arguments.kwargs) or 0  # --help and --version return None
    except (CycloptsError, SandgymError) as error:
        _print_to_stderr(f"error: {error}")
        return 2 if isinstance(error, CycloptsError | ConfigError) else 1
    except SystemExit as error:  # from a task that user code started, which asyncio lets end the whole loop
        if isinstance(error.__context__, BrokenPipeError):  # which is how rich ends under `| head`
            return 1
        _print_to_stderr(f"error: a plug-in raised SystemExit({error.code!r}), which stopped the run")
        return 1
    except KeyboardInterrupt:
        _print_to_stderr("interrupted")
        return 130
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
