"""Flooding and training on edits on a 2-layer BERT, also against people's own misspellings."""

import argparse
import json
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import pandas
import torch

from benchmarks.timing import markdown_table
from floodingx_ext._cli import main as floodingx
from floodingx_ext._edits import Edit, words
from floodingx_ext.robustness import compare
from floodingx_ext.robustness._attacks.folder import AttackFolder
from floodingx_ext.robustness._judging.metrics import formatted, paired_difference
from floodingx_ext.robustness._victims.victim import Victim

RESULTS = Path(__file__).parent / "results" / "evidence.json"
SEEDS = (1, 2, 3)
_COMMAND = """
    compare --dataset sst2 --rows 8000 --epochs 12 --seeds 1 2 3
    --model google/bert_uncased_L-2_H-128_A-2 --learning-rate 3e-4
    --levels 0.02 0.05 0.1 0.3 --edits 0.25 --attacks one-typo one-synonym --examples 872
"""
_SEARCH, _SEARCHED_ROWS = "wordnet-swap", 300


def _misspellings() -> dict[str, list[str]]:
    """Those of codespell's list that can stand for one word only."""
    listed = resources.files("codespell_lib").joinpath("data/dictionary.txt")
    by_word = defaultdict(list)
    for line in listed.read_text(encoding="utf-8").splitlines():
        wrong, right = line.split("->")
        if wrong.isalpha() and right.isalpha():
            by_word[right].append(wrong)
    return by_word


def _against_misspellings(models: Mapping[str, Sequence[Path]], rows: Any) -> dict[str, Any]:
    """A row counts if the model is right on it, and under every misspelling of one word."""
    by_word = _misspellings()
    variants = [
        [text, *(Edit(a, b, w).apply(text) for a, b in words(text) for w in by_word[text[a:b]])]
        for text in rows.text
    ]

    def survivors(folder: Path) -> list[int]:
        victim = Victim(folder, torch.device("cpu"))
        answers = (victim.logits([(text,) for text in texts]).argmax(1) for texts in variants)
        labels = map(victim.classes.index, rows.label)
        return [int((own == label).all()) for own, label in zip(answers, labels, strict=True)]

    right = {name: torch.tensor(list(map(survivors, own))) for name, own in models.items()}
    plain = next(iter(right.values()))
    return {
        "per_row": statistics.fmean(map(len, variants)) - 1,
        "accuracy": {name: 100 * own.double().mean().item() for name, own in right.items()},
        "gains": {name: paired_difference((own - plain).tolist()) for name, own in right.items()},
    }


def run(work: Path, flags: Sequence[str]) -> dict[str, Any]:
    if floodingx([*_COMMAND.split(), f"--output={work}", *flags]):
        raise SystemExit(1)
    verdict = json.loads((work / "verdict.json").read_text())
    recipes = ("plain", f"flooding-{verdict['sweep']['best']}", "plain+edits")
    models = {
        name: [work / "sst2" / f"{recipe}-seed{seed}" / "model" for seed in SEEDS]
        for name, recipe in zip(verdict["figures"], recipes, strict=True)
    }
    judged = AttackFolder(work / "sst2" / f"plain-seed{SEEDS[0]}" / "one-typo").records()
    rows = pandas.DataFrame(judged)[["original", "label"]].rename(columns={"original": "text"})
    searched = compare(
        rows,
        models={name: seeds[0] for name, seeds in models.items()},
        attacks=_SEARCH,
        examples=_SEARCHED_ROWS,
        output=work.with_name(f"{work.name}-search"),
    ).as_json()
    kept = ("examples", "comparisons", "figures")
    return {key: verdict[key] for key in kept} | {
        "search": {key: searched[key] for key in kept},
        "misspellings": _against_misspellings(models, rows),
    }


def _gain_row(title: str, verdict: Mapping[str, Any], stage: str) -> list[str]:
    plain = next(iter(verdict["figures"].values()))
    accuracy = statistics.fmean(seed["accuracy"][stage] for seed in plain)
    gains = (formatted(found["gains"][stage], True) for found in verdict["comparisons"])
    return [title, f"{accuracy:.1f}", *gains]


def tables(results: Path) -> str:
    result = json.loads(results.read_text())
    plain, *others = result["figures"]
    human = result["misspellings"]
    gains = [formatted(human["gains"][name], True) for name in others]
    rows = [
        _gain_row("no edit", result, "clean"),
        _gain_row("every typo and synonym", result, "exact"),
        _gain_row("every typo", result, "one-typo"),
        _gain_row("every synonym", result, "one-synonym"),
        ["people's misspellings", f"{human['accuracy'][plain]:.1f}", *gains],
        _gain_row("WordNet-Swap", result["search"], _SEARCH),
        _gain_row("its worst case", result["search"], "worst"),
    ]
    return markdown_table(["accuracy under", plain, *(f"{name} gains" for name in others)], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to compare.")
    parser.add_argument("--results", type=Path, default=RESULTS, help="a new file starts the runs")
    parser.add_argument("--work", type=Path, default=Path("runs/sweep"), help="for the models")
    args, flags = parser.parse_known_args()
    if not args.results.exists():
        args.results.write_text(json.dumps(run(args.work, flags)) + "\n")
    print(tables(args.results))


if __name__ == "__main__":
    main()
