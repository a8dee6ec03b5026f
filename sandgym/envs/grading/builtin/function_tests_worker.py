"""The program that `function_tests.py` runs in both sandboxes: `test` runs the tests, and `call` the agent's code.

It needs only the standard library of any Python from 3.8.
"""

from __future__ import annotations

import ast
import builtins
import importlib
import inspect
import itertools
import json
import os
import random
import re
import sys
import traceback
import unittest
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
METHOD_PREFIX = "Solution()."
NODE_CLASSES = "ListNode", "TreeNode"
NODE_LINKS = "next", "left", "right"


class MissingCall(BaseException):
    """Raised for a call whose result is not known yet. It is not an Exception, so that the tests do not catch it."""


class Opaque:
    """Replaces a value that cannot be encoded, such as a regex match. It keeps its truth value, and equals nothing."""

    def __init__(self, truth: bool) -> None:
        self._truth = truth

    def __bool__(self) -> bool:
        return self._truth


class Node:
    """Stands for a ListNode or a TreeNode from the other sandbox."""

    val: Any


def encode_nodes(root: Any) -> list[Any]:
    """Encode a linked list or a tree as a table: each node's value, and the row that each of its links leads to."""
    nodes = [root]
    rows_by_id = {id(root): 0}
    table = []
    for node in nodes:  # which grows
        links = {name: getattr(node, name) for name in NODE_LINKS if hasattr(node, name)}
        for child in links.values():
            if child is not None and id(child) not in rows_by_id:
                rows_by_id[id(child)] = len(nodes)
                nodes.append(child)
        table.append([encode(node.val), {name: rows_by_id.get(id(child)) for name, child in links.items()}])
    return table


def decode_nodes(table: list[Any]) -> Node:
    nodes = [Node() for _ in table]
    for row, (value, links) in enumerate(table):
        nodes[row].val = decode(value)
        for name in links.keys() & NODE_LINKS:
            setattr(nodes[row], name, None if links[name] is None else nodes[links[name]])
    return nodes[0]


def encode(value: Any) -> Any:
    """Turn a value into JSON data: a scalar, or a list of its type's name and its content."""
    value = value.tolist() if hasattr(value, "tolist") else value  # NumPy's arrays and scalars
    if value is None or isinstance(value, (bool, float, str)):
        return value
    if isinstance(value, int):
        return ["int", hex(value)]  # unlike decimal, hex has no limit on digits
    if isinstance(value, complex):
        return ["complex", [value.real, value.imag]]
    if isinstance(value, (bytes, bytearray)):
        return ["bytes", value.hex()]
    if isinstance(value, dict):
        return ["dict", [[encode(key), encode(item)] for key, item in value.items()]]
    for name, kind in COLLECTIONS.items():
        if isinstance(value, kind):
            return [name, [encode(item) for item in value]]
    if isinstance(value, (Iterator, range)):
        return ["iterator", [encode(item) for item in value]]
    if isinstance(value, Node) or (type(value).__name__ in NODE_CLASSES and hasattr(value, "val")):
        return ["nodes", encode_nodes(value)]
    return ["opaque", bool(value)]


def decode(data: Any) -> Any:
    """Reverse `encode`. If `data` stands for an exception, raise it."""
    if not isinstance(data, list):
        return data
    kind, content = data
    if kind == "raise":
        name, message = content
        error = getattr(builtins, name, None)
        if not (isinstance(error, type) and issubclass(error, Exception)):
            raise Exception(name)
        raise error("", b"", 0, 0, message) if error is UnicodeDecodeError else error(message)
    decoders: dict[str, Callable[[Any], Any]] = {
        "int": lambda text: int(text, 16),
        "complex": lambda parts: complex(*parts),
        "bytes": bytes.fromhex,
        "dict": lambda pairs: {decode(key): decode(item) for key, item in pairs},
        "iterator": lambda items: map(decode, items),
        "nodes": decode_nodes,
        "opaque": lambda truth: Opaque(bool(truth)),
    }
    return decoders[kind](content) if kind in decoders else COLLECTIONS[kind](map(decode, content))


def make_calls(calls: list[str]) -> list[Any]:
    """Make each encoded call on solution.py, and return its encoded result or exception."""
    sys.path[0] = os.getcwd()
    module = importlib.import_module("solution")
    results = []
    for call in calls:
        name, arguments, keywords = decode(json.loads(call))
        is_method = name.startswith(METHOD_PREFIX)
        function = getattr(module.Solution(), name[len(METHOD_PREFIX) :]) if is_method else getattr(module, name)
        try:
            results.append(encode(function(*arguments, **keywords)))
        except Exception as error:
            builtin_base = next(base for base in type(error).__mro__ if base.__module__ == "builtins")
            message = error.args[0] if isinstance(error, KeyError) and error.args else error  # whose str adds quotes
            results.append(["raise", [builtin_base.__name__, str(message)[:1000]]])
    return results


def require_pass(result: Any) -> None:
    """Finish an async test, and fail one that returns False in place of asserting."""
    if inspect.iscoroutine(result):
        import asyncio  # late, as it is slow to import

        result = asyncio.run(result)
    assert result is not False, "the test returned False"


def wrap_test_calls(tests: ast.Module) -> None:
    """Change each of the module's own calls of `check` or of a test function to go through `require_pass`."""
    functions = (ast.FunctionDef, ast.AsyncFunctionDef)
    names = {node.name for node in tests.body if isinstance(node, functions) and re.match("check$|test", node.name)}
    for node in ast.walk(tests):
        if (
            isinstance(node, ast.Expr)
            and isinstance(node.value, ast.Call)
            and getattr(node.value.func, "id", 0) in names
        ):
            node.value = ast.Call(ast.Name("__require_pass__", ast.Load()), [node.value], [])


class ContinueAfterMissingCall(ast.NodeTransformer):
    """Makes statements ignore errors once a call is missing, so that one run finds as many calls as it can."""

    def generic_visit(self, node: ast.AST) -> ast.AST:
        node = super().generic_visit(node)
        if not isinstance(node, (ast.Assert, ast.Expr, ast.Assign, ast.AugAssign, ast.If, ast.For)):
            return node
        guarded: Any = ast.parse("try: pass\nexcept BaseException:\n if not __missing__: raise").body[0]
        guarded.body = [node]
        return ast.copy_location(guarded, node)  # type: ignore[no-any-return]


def run_tests(tests: str, names: list[str], results_by_call: dict[str, Any]) -> dict[str, Any]:
    """Run the tests on the known results. Report the calls that are still missing, and the first failure."""
    missing: dict[str, None] = {}  # an ordered set

    def make_proxy(name: str) -> Callable[..., Any]:
        def look_up(*arguments: Any, **keywords: Any) -> Any:
            call = json.dumps(encode([name, arguments, keywords]))
            if call not in results_by_call:
                missing[call] = None
                raise MissingCall
            try:
                return decode(results_by_call[call])
            except StopIteration:  # it would end a loop such as all(map(...)) early, and in success
                if "StopIteration" in tests:
                    raise
                raise RuntimeError(f"{name} raised StopIteration") from None

        return look_up

    module = ast.parse(tests)
    wrap_test_calls(module)
    code = compile(ast.fix_missing_locations(ContinueAfterMissingCall().visit(module)), "tests", "exec")
    random.seed(0)  # each round must make the same calls
    proxies: dict[str, Any] = {name: make_proxy(name) for name in names}
    methods = {name[len(METHOD_PREFIX) :]: proxies[name] for name in names if name.startswith(METHOD_PREFIX)}
    if methods:
        proxies["Solution"] = type("Solution", (), {name: staticmethod(proxy) for name, proxy in methods.items()})
    sys.path.append("/tests/pytest.zip")  # last, so that an image's own pytest comes first
    scope = {"__name__": "__main__", "__missing__": missing, "__require_pass__": require_pass, **proxies}
    unittest.main = lambda *_, **__: None  # type: ignore[assignment]  # it would look in this file
    failure = None
    try:
        try:
            exec(code, scope)
        except SystemExit as error:
            if error.code:
                raise
        run_test_cases({name: value for name, value in scope.items() if name not in names})
    except BaseException as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == "tests"]
        statement = tests.split("\n")[lines[-1] - 1].strip()[:500] if lines and lines[-1] else ""
        failure = f"{statement}\n{traceback.format_exception_only(type(error), error)[-1][:1000]}".strip()
    return {"missing": list(missing), "failure": failure}


def run_test_cases(scope: dict[str, Any]) -> None:
    """Run all the test cases that pytest or unittest would find, and then raise the first failure, if any."""
    failures = []
    for name, value in scope.items():
        for test in list_test_cases(name, value):
            try:
                require_pass(test())
            except unittest.SkipTest:
                continue
            except BaseException as error:  # the others still run, to find their missing calls
                failures.append(error)
    if failures:
        raise failures[0]


def list_test_cases(name: str, value: Any) -> Iterator[Callable[[], Any]]:
    """Yield the test cases that one of a module's names stands for. A function that needs arguments is a helper."""
    if isinstance(value, type) and issubclass(value, unittest.TestCase):
        yield partial(run_unittest_class, value)
    elif isinstance(value, type) and name.startswith("Test"):
        for member_name, member in inspect.getmembers(value):
            if member_name.startswith("test") and callable(member):
                for parameters in list_parameters(member):
                    yield partial(run_pytest_method, value, member_name, parameters)
            elif isinstance(member, type):
                yield from list_test_cases(member_name, member)
    elif name.startswith("test") and inspect.isfunction(value):
        required_arguments = value.__code__.co_argcount - len(value.__defaults__ or ())
        for parameters in list_parameters(value):
            if required_arguments <= len(parameters):
                yield partial(value, **parameters)


def list_parameters(test: Any) -> Iterator[dict[str, Any]]:
    """Yield the keyword arguments of each case that `pytest.mark.parametrize` gives a test. With none, there is one."""
    axes = []
    for mark in getattr(test, "pytestmark", ()):
        if mark.name == "skip":
            return
        if mark.name == "parametrize":
            names, cases = mark.args
            names = names.replace(",", " ").split() if isinstance(names, str) else names
            axes.append([dict(zip(names, list_case_values(case, mark.args[0]))) for case in cases])  # noqa: B905
    for combination in itertools.product(*axes):
        yield {name: value for case in combination for name, value in case.items()}


def list_case_values(case: Any, names: Any) -> Any:
    if type(case).__name__ == "ParameterSet":  # from pytest.param
        return case.values
    return [case] if isinstance(names, str) and "," not in names else case


def run_unittest_class(test_class: type[unittest.TestCase]) -> None:
    result = unittest.defaultTestLoader.loadTestsFromTestCase(test_class).run(unittest.TestResult())
    details = [f"{test}: {text.strip().splitlines()[-1]}" for test, text in result.errors + result.failures]
    assert result.wasSuccessful(), "\n".join(details)


def run_pytest_method(test_class: type[Any], name: str, parameters: dict[str, Any]) -> Any:
    if hasattr(test_class, "setup_class"):
        call_setup(test_class.setup_class, test_class)
    instance = test_class()
    method = getattr(instance, name)
    if hasattr(instance, "setup_method"):
        call_setup(instance.setup_method, method)
    return method(**parameters)


def call_setup(setup: Callable[..., Any], optional_argument: Any) -> None:
    if inspect.signature(setup).parameters:
        setup(optional_argument)
    else:
        setup()


if __name__ == "__main__":
    with open("/tests/given.json") as file:
        request = json.load(file)
    response = run_tests(**request) if sys.argv[1] == "test" else make_calls(request)
    with open("/logs/verifier/out.json", "w") as file:
        json.dump(response, file)
