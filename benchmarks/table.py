"""`make bench`: print each ratio as it is measured, and write them all to results.json."""

import importlib
import json
import sys
from pathlib import Path

BENCHMARKS = (
    "containers",
    "sandboxes",
    "step",
    "agent_update",
    "sampling",
    "stragglers",
    "growth",
    "gateway",
    "data_sets",
    "viewer",
)


def main(names: list[str]) -> None:
    """Run the benchmarks in `names` and keep the others' stored ratios, or with no names, run them all."""
    unknown = set(names) - set(BENCHMARKS)
    if unknown:
        sys.exit(f"no benchmark is named {', '.join(unknown)}; choose from {', '.join(BENCHMARKS)}")
    results = Path(__file__).with_name("results.json")
    ratios = json.loads(results.read_text()) if names and results.exists() else {}
    print("| Key | Ratio | From |\n|---|---|---|", flush=True)
    for name in names or BENCHMARKS:
        for comparison in importlib.import_module(name).run_benchmark():
            print(f"| {comparison.key} | {comparison.ratio:.2f} | {comparison.detail} |", flush=True)
            ratios[comparison.key] = round(comparison.ratio, 3)
            results.write_text(json.dumps(ratios, indent=1) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:])
