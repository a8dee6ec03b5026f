"""Small repositories with bugs to find and fix, at three levels. Rewards are decided on the host."""

import random
from collections.abc import Callable
from dataclasses import dataclass

import sandgym
from sandgym import Draw, Shell, Step, Task

# Held-out tasks are made of names that training never shows. None may be a built-in module's.
NAMES = {
    "train": """
        price cost size count width height speed score level total rate gain load depth mass span age rank limit budget
        weight length value amount volume margin offset charge credit income profit salary stock tax fee hours
    """,
    "eval": "angle bonus debt delay energy factor force grade loss power quota radius range rent scale wage",
}
SHOWN = [(2, 13), (13, 2), (13, 13)]


@dataclass(frozen=True)
class Rule:
    """What a function should do, in words and in Python, and a piece of its code that a bug replaces."""

    purpose: str
    code: str
    expected: Callable[[int, int, int], object]
    right: str
    wrong: tuple[str, ...]


RULES = (
    Rule("the sum of {a} and {b}", "{a} + {b}", lambda a, b, n: a + b, " + ", (" - ", " * ")),
    Rule("{a} minus {b}", "{a} - {b}", lambda a, b, n: a - b, " - ", (" + ", " % ")),
    Rule("the product of {a} and {b}", "{a} * {b}", lambda a, b, n: a * b, " * ", (" + ", " - ")),
    Rule("the larger of {a} and {b}", "max({a}, {b})", lambda a, b, n: max(a, b), "max(", ("min(", "pow(")),
    Rule("the smaller of {a} and {b}", "min({a}, {b})", lambda a, b, n: min(a, b), "min(", ("max(", "pow(")),
    Rule("whether {a} is less than {b}", "{a} < {b}", lambda a, b, n: a < b, " < ", (" > ", " == ")),
    Rule("whether {a} equals {b}", "{a} == {b}", lambda a, b, n: a == b, " == ", (" != ", " < ")),
    Rule("{a} times {n}, plus {b}", "{a} * {n} + {b}", lambda a, b, n: a * n + b, " {n} ", (" {m} ",)),
    Rule("twice {a}, plus {b}", "2 * {a} + {b}", lambda a, b, n: 2 * a + b, "+ {b}", ("+ {a}", "+ {m}")),
)


@dataclass(frozen=True)
class Module:
    name: str
    purpose: str
    good: str
    bad: str
    fix: str
    calls: str
    answers: str
    sample: str  # true while the bug is there, on other inputs than the grader's


def make_module(rng: random.Random, name: str, a: str, b: str) -> Module:
    rule, (n, m) = rng.choice(RULES), rng.sample(range(3, 20), 2)
    purpose, code, right, wrong = (
        text.format(a=a, b=b, n=n, m=m) for text in (rule.purpose, rule.code, rule.right, rng.choice(rule.wrong))
    )
    low, high = sorted(rng.sample(range(3, 12), 2))
    inputs = [(low, high), (high, low), (high, high)]
    head, found = f"def get_{name}({a}, {b}):\n    return ", wrong.strip(" (")
    # The line's number keeps the fix away from the signature.
    return Module(
        name=name,
        purpose=purpose,
        good=f"{head}{code}\n",
        bad=f"{head}{code.replace(right, wrong)}\n",
        fix=f"sed -i '2s/{found}/{right.strip(' (')}/' {name}.py",
        calls=f"from {name} import get_{name} as f; print([f(*x) for x in {inputs}])",
        answers=str([rule.expected(x, y, n) for x, y in inputs]),
        sample=f"[get_{name}(*x) for x in {SHOWN}] != {[rule.expected(x, y, n) for x, y in SHOWN]}",
    )


def make_modules(draw: Draw, count: int) -> list[Module]:
    names = draw.rng.sample(NAMES[draw.split].split(), 3 * count)
    return [make_module(draw.rng, *names[3 * index : 3 * index + 3]) for index in range(count)]


def make_task(instruction: str, modules: list[Module], bugs: int, solution: list[str], *, checker: bool) -> Task:
    """The first `bugs` modules start broken, and all must work in the end."""

    async def grade(shell: Shell) -> float:
        # The sandbox gets the inputs, and never the answers.
        program = "\n".join(module.calls for module in modules)
        result = await shell.exec(f"python3 -SB -c '{program}'", timeout=5)
        return result.output.splitlines() == [module.answers for module in modules]

    files = {f"{module.name}.py": module.bad if index < bugs else module.good for index, module in enumerate(modules)}
    if checker:
        files["check.py"] = "".join(
            f"from {m.name} import get_{m.name}\n"
            f"if {m.sample}:\n    print('get_{m.name} in {m.name}.py should return {m.purpose}')\n"
            for m in sorted(modules, key=lambda module: module.name)
        )
    step = Step(instruction=instruction, grader=grade, solution=tuple(solution))
    return Task(steps=(step,), files=dict(sorted(files.items())), turns=len(solution) + 2 * checker)


@sandgym.family
def bugfix_easy(draw: Draw) -> Task:
    """One bug, in a file that the instruction names."""
    [module] = modules = make_modules(draw, 1)
    instruction = f"get_{module.name} in {module.name}.py should return {module.purpose}. Fix it."
    return make_task(instruction, modules, 1, [f"cat {module.name}.py", module.fix], checker=False)


def hunt(draw: Draw, size: int, bugs: int) -> Task:
    modules = make_modules(draw, size)
    broken = sorted(modules[:bugs], key=lambda module: module.name)
    solution = ["python3 -B check.py", *(command for m in broken for command in (f"cat {m.name}.py", m.fix))]
    names = ", ".join(sorted(f"{module.name}.py" for module in modules))
    return make_task(f"Something is wrong in {names}. Run check.py, and fix it.", modules, bugs, solution, checker=True)


@sandgym.family
def bugfix_medium(draw: Draw) -> Task:
    """One bug among three files, which a checker points to."""
    return hunt(draw, 3, 1)


@sandgym.family
def bugfix_hard(draw: Draw) -> Task:
    """Two bugs among five files."""
    return hunt(draw, 5, 2)
