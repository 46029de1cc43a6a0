"""Run what is missing of the study, then print its tables and draw its plot."""

import argparse
from pathlib import Path

from benchmarks.overfitting import plan, report
from benchmarks.overfitting.runs import Study
from floodingx_ext._runs.processes import Processes, choose_device


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, help="a folder per data set (default: the hub)")
    parser.add_argument(
        "--work", type=Path, default=Path("runs/overfitting"), help="for the models"
    )
    parser.add_argument(
        "--results", type=Path, default=plan.RESULTS, help="a new one starts afresh"
    )
    parser.add_argument("--device")
    args = parser.parse_args()
    Study(
        args.data_dir, args.work, args.results, Processes(choose_device(args.device))
    ).run_missing()
    try:
        print(report.tables(args.results))
        report.draw(args.results, args.results.with_suffix(".png"))
    except FileNotFoundError as error:
        print(f"Another process is still making {error.filename}.")


if __name__ == "__main__":
    main()
