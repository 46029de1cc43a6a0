"""Writes the results table as Markdown, LaTeX and CSV."""

import itertools
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from floodingx_ext import _edits
from floodingx_ext._runs import OutputFolder
from floodingx_ext.robustness._attacks.kinds import ATTACKS
from floodingx_ext.robustness._grid import MODEL, Run, read_runs, writing_to
from floodingx_ext.robustness._judging.metrics import OUTCOMES, TITLES, formatted, summarise
from floodingx_ext.robustness._pages import as_csv, as_latex, markdown_table
from floodingx_ext.robustness._table.gains import gains_markdown
from floodingx_ext.robustness._table.pools import pool_title, pools
from floodingx_ext.robustness._table.presets import PAPER_DATASETS

MARKDOWN, LATEX, CSV, GAINS = "table.md", "table.tex", "table.csv", "gains.md"
_PER_ATTACK = ("aua", "suc", "queries")
_LEAD = ["Data", "Method", "Training s", "Examples", TITLES["clean"]]


def write_tables(table: Path) -> None:
    with writing_to(table):
        papers = [table / name for name in PAPER_DATASETS]
        runs = read_runs(dict.fromkeys([*papers, *sorted(table.iterdir())]))
        attacks = [
            a for a in ATTACKS if any(a in (*run.model.attacks, *run.failures) for run in runs)
        ]
        by_method = [
            list(seeds) for _, seeds in itertools.groupby(runs, lambda r: (r.data, r.recipe))
        ]
        rows = [
            _row(pool, attacks, is_all=len(pool) == len(seeds))
            for seeds in by_method
            for pool in pools(seeds)
        ]
        notes = list(dict.fromkeys(_notes(runs, attacks)))
        folder = OutputFolder(table)
        folder.write_text(MARKDOWN, _markdown(attacks, rows, notes))
        folder.write_text(LATEX, _latex(attacks, rows, notes))
        folder.write_text(CSV, as_csv(_csv_rows(runs)))
        folder.write_text(GAINS, gains_markdown(by_method, attacks))


def _pooled(seeds: Sequence[Run], attack: str) -> dict[str, Any] | str:
    """Return the seeds' summary on the examples that all of them met, or why there is none."""
    if any(attack in run.failures or MODEL in run.failures for run in seeds):
        return "failed"
    if not all(attack in run.model.attacks for run in seeds):
        return "not run"
    by_seed = [run.model.attacks[attack].records for run in seeds]
    return summarise([r for records in zip(*by_seed, strict=False) for r in records], len(seeds))


def _row(seeds: Sequence[Run], attacks: Sequence[str], is_all: bool) -> list[str]:
    pooled = [_pooled(seeds, attack) for attack in attacks]
    done = [summary for summary in pooled if isinstance(summary, dict)]
    absent = "failed" if any(run.failures for run in seeds) else "not run"
    seconds = [run.model.result["train_seconds"] for run in seeds if run.model.result]
    sizes = [str(summary["examples"]) for summary in done]
    row = [
        seeds[0].data_title,
        pool_title(seeds, is_all),
        f"{statistics.fmean(seconds):.0f}" if len(seconds) == len(seeds) else absent,
        "/".join(sizes if len(set(sizes)) > 1 else sizes[:1]) or "0",
        formatted(max(done, key=lambda summary: summary["examples"])["clean"]) if done else absent,
    ]
    for summary in pooled:
        row += [summary if isinstance(summary, str) else formatted(summary[m]) for m in _PER_ATTACK]
    return row


def _notes(runs: Sequence[Run], attacks: Sequence[str]) -> Iterator[str]:
    yield "Brackets hold 95% intervals over the examples. They leave out the spread between seeds."
    if substitutes := [ATTACKS[a].title for a in attacks if ATTACKS[a].stands_in_for]:
        yield f"Substitutes, whose figures are not the paper's attacks': {', '.join(substitutes)}."
    yield from _size_notes(runs)
    yield from _failure_notes(runs)
    for run in runs:
        if run.model.result and run.model.result.get("flood_level") is not None:
            yield f"{run.model.title}: {_level_note(run.model.result)}"
        yield from run.model.flaws
        for attack, stored in run.model.attacks.items():
            title = f"{run.model.title}: {ATTACKS[attack].title}"
            if (version := stored.description["settings"]["edit_set"]) != _edits.VERSION:
                yield (
                    f"{title} used version {version} of the edits, so its figures cannot be "
                    f"compared with those of version {_edits.VERSION}."
                )
            if spent := sum(record["outcome"] == "exhausted" for record in stored.records):
                budget = stored.description["settings"]["query_budget"]
                yield (
                    f"{title} used up its {budget} queries on {spent} example(s), which count as "
                    "surviving."
                )


def _failure_notes(runs: Sequence[Run]) -> Iterator[str]:
    """Data that cannot be read fails every run on it, and is told once."""
    names = defaultdict(list)
    for run in runs:
        for part, cause in run.failures.items():
            work = "training" if part == MODEL else ATTACKS[part].title
            names[f"{work} failed. {cause}"].append(run.model.title)
    for failure, (first, *others) in names.items():
        yield f"{first}{f', and {len(others)} more' if others else ''}: {failure}"


def _size_notes(runs: Sequence[Run]) -> list[str]:
    data_titles = defaultdict(list)
    for run in runs:
        if run.model.description and run.model.result:
            settings, rows = (
                run.model.description["settings"],
                run.model.description["data"]["train"]["rows"],
            )
            sizes = (
                f"{settings['model']}, {rows:,} rows, {settings['epochs']} epochs, "
                f"{run.model.result['max_length']} tokens, on {run.model.result['device']}"
            )
            data_titles[sizes].append(run.data_title)
    return [f"{', '.join(dict.fromkeys(names))}: {sizes}." for sizes, names in data_titles.items()]


def _level_note(result: dict[str, Any]) -> str:
    source = f", from {result['search']['source']}" if "search" in result else ""
    return f"flooded at {result['flood_level']:.3g}{source}."


def _markdown(attacks: Sequence[str], rows: Sequence[list[str]], notes: Sequence[str]) -> str:
    head = _LEAD + [f"{ATTACKS[a].title} {TITLES[m]}" for a in attacks for m in _PER_ATTACK]
    return markdown_table(head, rows, notes)


def _latex(attacks: Sequence[str], rows: Sequence[list[str]], notes: Sequence[str]) -> str:
    def line(cells: Sequence[str]) -> str:
        return " & ".join(map(as_latex, cells)) + r" \\"

    def two_lines(row: Sequence[str]) -> str:
        """With the intervals beside the figures, a page would shrink them past reading."""
        values, intervals = zip(
            *(re.split(r" (?=\()|$", cell)[:2] for cell in row[1:]), strict=True
        )
        small = " & ".join(rf"\scriptsize {as_latex(text)}" for text in intervals)
        return f"{line([row[0], *values])}\n& {small} " + r"\\[2pt]"

    spans = [rf"\multicolumn{{3}}{{c}}{{{ATTACKS[attack].title}}}" for attack in attacks]
    lines = [
        r"% Needs \usepackage{booktabs,graphicx}",
        r"\begin{table*}",
        r"\caption{Accuracy before and under attack.}\smallskip",
        r"\setlength{\tabcolsep}{3pt}",
        r"\resizebox{\textwidth}{!}{%",
        rf"\begin{{tabular}}{{ll{'r' * (3 + 3 * len(attacks))}}}",
        r"\toprule",
        " & ".join([""] * len(_LEAD) + spans) + r" \\",
        line(_LEAD + [TITLES[metric] for _ in attacks for metric in _PER_ATTACK]),
    ]
    for _, of_one_data_set in itertools.groupby(rows, lambda row: row[0]):
        lines += [r"\midrule", *map(two_lines, of_one_data_set)]
    # The notes are not the caption, which TeX first sets on one line of limited length.
    lines += [
        r"\bottomrule",
        r"\end{tabular}}",
        r"\par\smallskip\scriptsize\raggedright",
        *map(as_latex, notes),
    ]
    return "\n".join([*lines, r"\end{table*}", ""])


def _csv_rows(runs: Sequence[Run]) -> Iterator[list[Any]]:
    """One row for each seed and attack."""
    figures = [metric + part for metric in TITLES for part in ("", "_low", "_high")]
    columns = ["data", "method", "seed", "attack", "status", "train_seconds", "flood_level"]
    columns += ["examples", *OUTCOMES, *figures, "error"]
    yield columns
    for run in runs:
        for part in (*run.model.attacks, *run.failures):
            row = {**run.model.result, "data": run.data, "seed": run.seed}
            row["method"] = run.recipe.name
            row |= {"attack": "" if part == MODEL else part, "error": run.failures.get(part)}
            row["status"] = "failed" if part in run.failures else "done"
            if part not in run.failures:
                row |= (summary := summarise(run.model.attacks[part].records))
                values = (value for metric in TITLES for value in summary[metric].values())
                row |= zip(figures, (value and round(value, 2) for value in values), strict=True)
            yield [row.get(column) for column in columns]
