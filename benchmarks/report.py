"""Tables and the plot for the results of benchmarks.speed."""

import importlib.util
from pathlib import Path
from typing import Any

from benchmarks.timing import Timing, markdown_table

OURS, FLOOR = "floodingx_ext", "read floor"


def _medians(case: dict[str, Any]) -> dict[str, float]:
    return {name: row["milliseconds"]["median"] for name, row in case["contenders"].items()}


def _summary_row(case: dict[str, Any]) -> list[str]:
    times = _medians(case)
    ours, floor = times.pop(OURS), times.pop(FLOOR)
    best = min((name for name in times if OURS not in name), key=times.__getitem__)
    return [case["case"], f"{ours:.3g}", f"{ours / floor:.2f}", best, f"{times[best] / ours:.2f}"]


def tables(results: dict[str, Any]) -> str:
    machine = ", ".join(f"{key} {value}" for key, value in results["machine"].items())
    header = ["case", "ms", "x floor", "fastest peer", "speed-up over it"]
    parts = [
        f"# Speed of accordance\n\nWritten by `python -m benchmarks.speed`: {machine}.\n",
        markdown_table(header, [_summary_row(case) for case in results["cases"]]),
        f"Host time: {results['host_microseconds_per_tensor']:.2f} µs a tensor.\n",
    ]
    header = ["contender", "ms: median (quartiles)", "GB/s", "extra MB", "error"]
    for case in results["cases"]:
        rows = [
            [
                name,
                Timing(**row["milliseconds"]),
                f"{row['gigabytes_per_second']:.1f}",
                f"{row['extra_megabytes']:,.1f}",
                "" if row["error"] is None else f"{row['error']:.0e}",
            ]
            for name, row in case["contenders"].items()
        ]
        parts += [f"## {case['case']}\n", markdown_table(header, rows)]
    return "\n".join(parts)


def plot(results: dict[str, Any], path: Path) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        print("matplotlib is not installed, so there is no plot.")
        return
    from matplotlib.figure import Figure

    cases = results["cases"]
    columns = min(len(cases), 3)
    rows = -(-len(cases) // columns)
    figure = Figure(figsize=(5 * columns, 2.7 * rows), layout="constrained")
    for index, case in enumerate(cases, 1):
        times = dict(sorted(_medians(case).items(), key=lambda item: -item[1]))
        ratios = [time / times[FLOOR] for time in times.values()]
        colours = [{OURS: "tab:red", FLOOR: "black"}.get(name, "silver") for name in times]
        axes = figure.add_subplot(rows, columns, index)
        axes.bar_label(axes.barh(list(times), ratios, color=colours), fmt=" %.3g")
        axes.set(title=case["case"], xscale="log", xlim=(0.5, 3 * max(ratios)))
    figure.supxlabel("time as a multiple of the read floor (lower is better)")
    figure.savefig(path, dpi=80)
