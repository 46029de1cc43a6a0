"""Run the cases that have no result yet, then print the tables and draw the picture."""

import argparse
import json
from pathlib import Path

from benchmarks.evidence.cases import Cases
from benchmarks.evidence.report import RESULTS, draw, tables


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="run only these, as one of several processes")
    parser.add_argument("--data-dir", type=Path, help="a folder per data set (default: the hub)")
    parser.add_argument(
        "--work", type=Path, default=Path("runs/evidence"), help="for the models and the attacks"
    )
    parser.add_argument("--results", type=Path, default=RESULTS, help="a new folder starts afresh")
    args = parser.parse_args()
    args.results.mkdir(parents=True, exist_ok=True)
    cases = Cases(args.data_dir, args.work).by_name()
    for name in args.cases or cases:
        if not (path := args.results / f"{name}.json").exists():
            path.write_text(json.dumps(cases[name]()) + "\n")
    if not args.cases:
        print(tables(args.results))
        draw(args.results, args.results.with_suffix(".png"))


if __name__ == "__main__":
    main()
