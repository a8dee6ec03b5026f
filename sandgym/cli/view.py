"""The `sandgym view` command."""

from pathlib import Path


def view(*runs: Path, port: int | None = None, html: Path | None = None) -> int:
    """Show runs in a web page, which follows them while they are in progress.

    Parameters
    ----------
    runs
        Run folders, or folders in which runs are or will be. By default ./runs.
    port
        On 127.0.0.1. By default 7391, or any free one if that is taken.
    html
        Write one file that needs no server, and exit.
    """
    import logging
    import sys

    from sandgym.errors import ConfigError
    from sandgym.runs.viewer.api import DEFAULT_FOLDER, ViewerApi
    from sandgym.runs.viewer.page import render_page
    from sandgym.runs.viewer.report import Report
    from sandgym.runs.viewer.server import make_server
    from sandgym.utils.terminal import escape_controls

    if html and port is not None:
        raise ConfigError("--html needs no port")
    if html and html.exists():
        raise ConfigError(f"--html: {html} exists; choose a new name")
    print("Indexing episodes...", file=sys.stderr)
    api = ViewerApi(runs or [DEFAULT_FOLDER])
    for run in api.list_runs():
        for damage in run["damage"]:
            logging.getLogger(__name__).warning("%s", damage)
    if html:
        report = Report(api)
        try:
            html.write_text(render_page(report.to_dict()), encoding="utf-8")
        except OSError as error:
            raise ConfigError(f"--html: cannot write {html}: {error.strerror}") from None
        print(f"Wrote {html}", *map(escape_controls, report.describe_omissions().values()), sep="\n")
        return 0
    with make_server(api, port) as server:
        print(f"Open http://127.0.0.1:{server.server_address[1]}/ and press Ctrl-C to stop.", flush=True)
        server.serve_forever()
    return 0
