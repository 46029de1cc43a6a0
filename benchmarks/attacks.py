"""Our attacks against the same ones from stock TextAttack parts, on the same examples.

Stock is its model wrapper, its sentence encoder and its masked language model, each with its
default padding. Needs the extra [attack], and sentence-transformers for that encoder.
"""

import argparse
import functools
import json
import random
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks.timing import describe_machine, markdown_table
from examples.labelled_text import SAMPLE
from floodingx_ext.data import read_examples
from floodingx_ext.robustness._attacks import SUBSTITUTES, AttackSettings, ResourcePaths
from floodingx_ext.robustness._textattack.library import textattack
from floodingx_ext.robustness._textattack.recipes import build_attack
from floodingx_ext.robustness._textattack.resources import Resources
from floodingx_ext.robustness._textattack.search import attack_text
from floodingx_ext.robustness._victim import Victim, output_indices

CPU = torch.device("cpu")


def _contenders(name: str, victim: Victim, paths: ResourcePaths) -> dict[str, Any]:
    sbert = textattack.constraints.semantics.sentence_encoders.SBERT
    stock_parts = {
        "UniversalSentenceEncoder": functools.partial(
            sbert, model_name=paths.encoder, metric="angular"
        ),
        "WordSwapMaskedLM": functools.partial(
            textattack.transformations.WordSwapMaskedLM, masked_language_model=paths.masked_lm
        ),
    }
    wrapper = textattack.models.wrappers.HuggingFaceModelWrapper(victim.model, victim.tokenizer)
    # New ones, so that no attack gains from another's cache.
    resources = Resources([AttackSettings(name)], paths, CPU)
    return {
        "stock": build_attack(AttackSettings(name), wrapper, resources, **stock_parts),
        "ours": build_attack(AttackSettings(name), victim, resources),
    }


def measure(name: str, victim: Victim, rows: list[tuple[str, int]]) -> dict[str, Any]:
    contenders = _contenders(name, victim, ResourcePaths())
    seconds, same, queries = dict.fromkeys(contenders, 0.0), 0, 0
    for text, label in rows:
        outcomes = []
        for contender, attack in contenders.items():
            started = time.perf_counter()
            result = attack_text(attack, (text,), label, seed=0)
            seconds[contender] += time.perf_counter() - started
            outcomes.append((type(result), result.num_queries, result.perturbed_text()))
        same += outcomes[0] == outcomes[1]
        queries += outcomes[0][1]
    return {
        "attack": name,
        "queries": queries,
        "stock s": round(seconds["stock"], 1),
        "ours s": round(seconds["ours"], 2),
        "speed-up": round(seconds["stock"] / seconds["ours"], 1),
        "same outcome, queries and text": f"{same} of {len(rows)}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    )
    parser.add_argument("--file", type=Path, default=SAMPLE, help="single texts and their labels")
    parser.add_argument("--examples", type=int, default=6)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    victim, examples = Victim(args.model, CPU), read_examples(args.file)
    indices = output_indices(examples, victim, {}, ())
    drawn = random.Random(0).sample(range(len(examples)), args.examples)
    rows = [(examples.texts[row][0], indices[examples.labels[row]]) for row in drawn]
    victim(["The first call pays for reading the weights."])
    results = [measure(name, victim, rows) for name in SUBSTITUTES.values()]
    words = sum(len(text.split()) for text, _ in rows) / len(rows)
    record = {"machine": describe_machine(CPU), "model": args.model, "mean_words": round(words, 1)}
    (args.out / "attacks-cpu.json").write_text(
        json.dumps({**record, "results": results}, indent=1) + "\n"
    )
    print(markdown_table(list(results[0]), [list(result.values()) for result in results]))


if __name__ == "__main__":
    main()
