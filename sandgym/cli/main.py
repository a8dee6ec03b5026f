"""The `sandgym` program, and its exit statuses."""

import gc
import io
import logging
import os
import signal
import sys
from importlib.metadata import version

from cyclopts import App, CycloptsError, Parameter

from sandgym.cli.doctor import doctor
from sandgym.cli.export import export
from sandgym.cli.images import images
from sandgym.cli.run import run
from sandgym.cli.sweep import sweep
from sandgym.cli.tasks import tasks
from sandgym.cli.terminal import printable
from sandgym.cli.trace import trace
from sandgym.cli.train import train
from sandgym.cli.view import view
from sandgym.errors import ConfigError, SandgymError

app = App(
    name="sandgym",
    help="Run agents on tasks in sandboxes, and train language models on the results.",
    version=lambda: version("sandgym"),
    default_parameter=Parameter(negative=()),
    result_action="return_value",
)
for command in (run, train, view, trace, export, tasks, images, sweep, doctor):
    app.command(command)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _complain(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


def _complain(message: str) -> None:
    print(printable(message), file=sys.stderr)


def main() -> None:
    gc.set_threshold(50_000)  # at the default, a tenth of the start goes on searching fresh imports for cycles
    if isinstance(sys.stdout, io.TextIOWrapper):  # a task's name may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.getLogger("sandgym").addHandler(_Notes())
    logging.getLogger("sandgym").setLevel(logging.INFO)
    logging.getLogger("sandgym").propagate = False  # or a library that sets up logging would double each note
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    # A shell starts background jobs with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        command, arguments, _ = app.parse_args(exit_on_error=False, print_error=False)
        status = command(*arguments.args, **arguments.kwargs)
    except (CycloptsError, SandgymError) as error:
        _complain(f"error: {error}")
        status = 2 if isinstance(error, CycloptsError | ConfigError) else 1
    except KeyboardInterrupt:
        _complain("interrupted")
        status = 130
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 1
    gc.freeze()  # or the interpreter would search every module for cycles on its way out
    sys.exit(status)
