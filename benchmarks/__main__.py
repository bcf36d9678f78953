"""Run benchmarks beside their peers, and print each ratio against its target."""

import argparse
import json
import sys
import traceback
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

from benchmarks.chart import chart
from benchmarks.harness import Result, Unavailable


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def in_words(ratio: float, unit: str) -> str:
    """Such as "2.5 times faster"."""
    if f"{ratio:.2f}" == "1.00":
        return "the same"
    better, worse = ("less", "more") if unit in ("MB", "KiB", "ms/s") else ("faster", "slower")
    return f"{figure(ratio)} times {better}" if ratio > 1 else f"{figure(1 / max(ratio, 1e-9))} times {worse}"


def row(result: Result) -> str:
    verdict = "" if result.target is None else "met" if result.ratio >= result.target else "MISSED"
    target = "" if result.target is None else f"{in_words(result.target, result.unit)}: {verdict}"
    ours, theirs = f"{figure(result.ours)} {result.unit}", f"{figure(result.theirs)} {result.unit}"
    return f"| {result.name} | {ours} | {result.peer} | {theirs} | {in_words(result.ratio, result.unit)} | {target} |"


def main() -> int:
    files = sorted(Path(__file__).parent.glob("[a-z]*.py"))
    known = [file.stem for file in files if "\ndef measure(" in file.read_text()]
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(known)}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw the ratios here, as SVG")
    parser.add_argument("--list", action="store_true", help="only name the benchmarks that would run")
    options = parser.parse_args()
    if unknown := set(options.names) - set(known):
        parser.error(f"no benchmark named {', '.join(sorted(unknown))}")
    names = options.names or known
    if options.list:
        print(*names, sep="\n")
        return 0

    print("| Case | Plugbox | Beside | Its figure | Plugbox is | Target |\n|---|---|---|---|---|---|")
    by_name: dict[str, list[Result]] = {}
    for name in names:
        try:
            measured = import_module(f"benchmarks.{name}").measure(options.rounds)
        except Unavailable as lack:
            print(f"skipped {name}: {lack}", file=sys.stderr)
        except Exception:
            traceback.print_exc()
        else:
            by_name[name] = measured
            print("\n".join(map(row, measured)), flush=True)
    complete = by_name.keys() == set(names)
    results = [result for measured in by_name.values() for result in measured]
    if options.json:
        options.json.write_text(json.dumps(by_name, default=asdict, indent=1))
    if options.chart:
        options.chart.write_text(chart(results))
    return 0 if complete and all(r.target is None or r.ratio >= r.target for r in results) else 1


if __name__ == "__main__":
    sys.exit(main())
