"""Reading each test's status from the log of a test command."""

import importlib
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import pairwise
from types import SimpleNamespace

Parser = Callable[[str], dict[str, str]]

FAILING = "FAILED", "ERROR"
COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# From Python 3.11, unittest says "test_a (module.Class.test_a)", where rows have "test_a (module.Class)".
REPEATED_METHOD = re.compile(r"\b(\w+) \(([\w.]+)\.\1\)")
SUMMARY_LINE = re.compile(r"(PASSED|FAILED|ERROR|XFAIL) (\S.*)")
VERBOSE_LINE = re.compile(r"(\S+::.*?) (PASSED|FAILED|ERROR|SKIPPED|XFAIL)\b")
UNITTEST_LINE = re.compile(r"(\w+ \([\w.]+\)) \.\.\. (ok|FAIL|ERROR|skipped|expected failure)\b")
UNITTEST_DOCSTRING = re.compile(r"^(\w+ \([\w.]+\))\n.*(?= \.\.\. )", re.MULTILINE)
UNITTEST_FAILURE_HEADING = re.compile(r"(?:FAIL|ERROR): (\w+ \([\w.]+\))")
UNITTEST_STATUSES = {"ok": "PASSED", "FAIL": "FAILED", "skipped": "SKIPPED", "expected failure": "XFAIL"}
SWEBENCH_LANGUAGES = "python", "javascript", "go", "rust", "java", "c", "php", "ruby"
MAX_LINE_CHARACTERS = 5000


def read_statuses(log: str, parser: Parser) -> dict[str, str]:
    """Parse a log. A test that any line reports as failed has failed, so that a printed `PASSED` hides nothing."""
    lines = [line[:MAX_LINE_CHARACTERS] for line in COLOUR.sub("", log).replace("\r\n", "\n").split("\n")]
    short_lines = [REPEATED_METHOD.sub(r"\1 (\2)", line) for line in lines]
    versions = [lines] if short_lines == lines else [lines, short_lines]
    statuses: dict[str, str] = {}
    for version in versions:
        statuses |= parser("\n".join(version))
    for version in versions:
        statuses |= {name: status for name, status in _find_failures(version, parser) if name in statuses}
    return statuses


def _find_failures(lines: list[str], parser: Parser) -> Iterator[tuple[str, str]]:
    """Yield each test that a line reports as failed, with its status."""
    for line, next_line in pairwise([*lines, ""]):
        # All that names a test whose subtest failed. Rows name a test that has a docstring by the line below.
        if heading := UNITTEST_FAILURE_HEADING.match(line):
            yield heading[1], "FAILED"
            yield next_line.strip(), "FAILED"
        if re.search(r"FAIL|ERROR| [FE]$", line):
            with suppress(LookupError, ValueError):  # a parser may need the lines before it
                yield from ((name, status) for name, status in parser(line).items() if status in FAILING)


def load_parser(name: str, instance_id: str = "") -> Parser:
    """Return the parser that a task names. Raises LookupError if its package has none of that name."""
    package, _, key = name.partition(":")
    if package == "swebench":
        return _load_swebench_parser(key, instance_id)
    if package == "swesmith":
        from swesmith.profiles import registry

        return registry.get(key).log_parser  # type: ignore[no-any-return]
    return {"builtin": parse_python_log, "r2e": parse_r2e_log}[package]


def _load_swebench_parser(function: str, instance_id: str) -> Parser:
    for language in SWEBENCH_LANGUAGES:
        module = importlib.import_module(f"swebench.harness.log_parsers.{language}")
        if function.startswith("parse_log") and hasattr(module, function):
            parse = getattr(module, function)
            return lambda log: parse(log, SimpleNamespace(instance_id=instance_id))
    raise LookupError(function)


def parse_python_log(log: str) -> dict[str, str]:
    """Parse the output of `pytest -rA`, `pytest -v` or `unittest -v`."""
    statuses = {}
    for line in UNITTEST_DOCSTRING.sub(r"\1", log).split("\n"):
        if match := SUMMARY_LINE.match(line):
            # A message may follow " - ", which a test's parameters may hold too.
            parts = match[2].split(" - ")[:20]
            for name in (" - ".join(parts[: count + 1]) for count in range(len(parts))):
                statuses[name] = match[1]
        elif match := VERBOSE_LINE.match(line):
            statuses[match[1]] = match[2]
        elif match := UNITTEST_LINE.match(line):
            statuses[match[1]] = UNITTEST_STATUSES.get(match[2], match[2])
    return add_truncated_ids(statuses)


def add_truncated_ids(statuses: dict[str, str]) -> dict[str, str]:
    """Add each pytest id cut at its first space, as SWE-bench's parser leaves them in rows. A failure wins."""
    cut: dict[str, str] = {}
    for name, status in statuses.items():
        first_word = name.split(" ")[0]
        if "::" in first_word and cut.get(first_word) not in FAILING:
            cut[first_word] = status
    return cut | statuses


def parse_r2e_log(log: str) -> dict[str, str]:
    """Parse pytest's summary into R2E-Gym's names, such as `Class.test_a`."""
    statuses = {}
    for line in log.rpartition("short test summary info")[2].split("\n"):
        match = SUMMARY_LINE.match(line)
        if match and match[1] != "XFAIL":
            statuses[normalize_r2e_name(".".join(match[2].split("::")[1:]))] = match[1]
    return statuses


def normalize_r2e_name(name: str) -> str:
    """Remove the colours and the message that R2E-Gym's rows keep in some tests' names."""
    return COLOUR.sub("", name).split(" - ")[0].strip()
