"""The `sandgym diagnose` command."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from sandgym.utils.terminal import escape_controls

if TYPE_CHECKING:
    from sandgym.runs.analysis.diagnosis.evidence import Finding


def diagnose(run: Path, /, *, json: bool = False) -> int:
    """Say what is wrong with a run, which may still be going on.

    Parameters
    ----------
    run
        A run folder.
    json
        Print each finding as a line of JSON.
    """
    from dataclasses import asdict
    from json import dumps

    from sandgym.runs.analysis.diagnosis import diagnose_run
    from sandgym.runs.analysis.indexed_run import IndexedRun

    with IndexedRun(run) as indexed:
        indexed.warn_of_damage()
        findings = diagnose_run(indexed)
    if json:
        lines = [dumps(asdict(finding)) for finding in findings]
    else:
        lines = list(format_findings(findings, run)) or ["No check found anything wrong."]
    for line in lines:
        print(line)
    return 0


def format_findings(findings: Sequence["Finding"], run: Path) -> Iterator[str]:
    """Yield the text of each finding, and then how to read an example."""
    for finding in findings:
        yield escape_controls(str(finding))
    if any(finding.examples for finding in findings):
        yield f"To read an example: sandgym trace {run} EXAMPLE"
