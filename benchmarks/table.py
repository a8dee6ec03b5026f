"""`make bench`: print each figure as it is measured, and write the ratios to results.json."""

import importlib
import json
import sys
from pathlib import Path

BENCHMARKS = "containers", "step", "sampling", "stragglers", "growth", "viewer"


def main(names: list[str]) -> None:
    if unknown := set(names) - set(BENCHMARKS):
        sys.exit(f"no benchmark is named {', '.join(unknown)}; choose from {', '.join(BENCHMARKS)}")
    results = Path(__file__).with_name("results.json")
    ratios = json.loads(results.read_text()) if names and results.exists() else {}
    print("| Key | Ratio | From |\n|---|---|---|", flush=True)
    for name in names or BENCHMARKS:
        for figure in importlib.import_module(name).figures():
            print(f"| {figure.key} | {figure.ratio:.2f} | {figure.detail} |", flush=True)
            ratios[figure.key] = round(figure.ratio, 3)
            results.write_text(json.dumps(ratios, indent=1) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:])
