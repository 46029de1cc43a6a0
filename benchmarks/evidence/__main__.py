"""Run the cases that have no result yet, then print the tables and draw the plot."""

import argparse
import json
from pathlib import Path

from benchmarks.evidence import report
from benchmarks.evidence.cases import Cases


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, help="a folder per data set (default: the hub)")
    parser.add_argument(
        "--work", type=Path, default=Path("runs/evidence"), help="for the models and the attacks"
    )
    parser.add_argument(
        "--results", type=Path, default=report.RESULTS, help="a new folder starts afresh"
    )
    args = parser.parse_args()
    args.results.mkdir(parents=True, exist_ok=True)
    for name, run in Cases(args.data_dir, args.work).by_name().items():
        if not (path := args.results / f"{name}.json").exists():
            path.write_text(json.dumps(run(), indent=1) + "\n")
    print(report.tables(args.results))
    report.draw(args.results, args.results.with_suffix(".png"))


if __name__ == "__main__":
    main()
