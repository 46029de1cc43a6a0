"""Time and memory to read a data file in each format, at its own size and at ten times that."""

import argparse
import csv
import functools
import json
import tempfile
from pathlib import Path

import pyarrow
import pyarrow.parquet
import torch

from benchmarks.timing import describe_machine, markdown_table, peak_extra_megabytes, time_calls
from floodingx_ext.data import read_examples

CPU = torch.device("cpu")


def _write(path: Path, rows: list[dict[str, str]]) -> None:
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".jsonl":
        path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    else:
        with path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, rows[0], delimiter="," if path.suffix == ".csv" else "\t")
            writer.writeheader()
            writer.writerows(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="such as SST-2's train.tsv")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    examples = read_examples(args.file)
    rows = [
        {"text": " ".join(texts), "label": label}
        for texts, label in zip(examples.texts, examples.labels, strict=True)
    ]
    results = []
    with tempfile.TemporaryDirectory() as folder:
        for suffix in ("tsv", "csv", "jsonl", "parquet"):
            for copies in (1, 10):
                _write(path := Path(folder, f"rows.{suffix}"), rows * copies)
                read = functools.partial(read_examples, path)
                megabytes = peak_extra_megabytes(read, CPU)
                results.append(
                    {
                        "format": suffix,
                        "rows": len(rows) * copies,
                        "file MB": round(path.stat().st_size / 1e6, 1),
                        "seconds": round(time_calls({0: read}, CPU, rounds=2)[0].median / 1e3, 2),
                        "peak MB": round(megabytes),
                    }
                )
    record = {"machine": describe_machine(CPU), "results": results}
    (args.out / "reading.json").write_text(json.dumps(record, indent=1) + "\n")
    print(markdown_table(list(results[0]), [list(result.values()) for result in results]))


if __name__ == "__main__":
    main()
