"""Our searches against stock TextAttack parts, and the exact attacks against the bare model.

Stock is its model wrapper, its sentence encoder and its masked language model, each with its
default padding. Needs the extra [attack], and sentence-transformers for that encoder.
"""

import argparse
import contextlib
import functools
import json
import random
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers

from benchmarks.timing import describe_machine, markdown_table
from examples.labelled_text import SAMPLE
from floodingx_ext.data import read_examples
from floodingx_ext.robustness._attacks.exact import EveryEdit
from floodingx_ext.robustness._attacks.kinds import (
    EXACT,
    SUBSTITUTES,
    AttackSettings,
    ResourcePaths,
)
from floodingx_ext.robustness._attacks.outcomes import Example
from floodingx_ext.robustness._attacks.resources import Resources
from floodingx_ext.robustness._attacks.textattack.library import textattack, tuned
from floodingx_ext.robustness._attacks.textattack.recipes import build_attack
from floodingx_ext.robustness._attacks.textattack.search import attack_text
from floodingx_ext.robustness._victims.victim import Victim, output_indices

CPU = torch.device("cpu")


def _stock_model(victim: Victim) -> Any:
    """The victim's own copy may have quicker linear layers."""
    return transformers.AutoModelForSequenceClassification.from_pretrained(victim.name)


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
    scorer: Any = victim.scorer
    model = _stock_model(victim)
    wrapper = textattack.models.wrappers.HuggingFaceModelWrapper(model, scorer.tokenizer)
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
            with tuned(None) if contender == "ours" else contextlib.nullcontext():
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
        "queries a second": round(queries / seconds["ours"], 1),
        "speed-up": round(seconds["stock"] / seconds["ours"], 1),
        "same outcome, queries and text": f"{same} of {len(rows)}",
    }


def measure_exact(name: str, victim: Victim, rows: list[tuple[str, int]]) -> dict[str, Any]:
    """The model's own throughput is on the very texts that the attack scored, at the best size."""
    scorer: Any = victim.scorer
    attacker = EveryEdit(name, Resources([AttackSettings(name)], ResourcePaths(), CPU), 0)
    scored: list[str] = []

    def noting(texts: Any) -> Any:
        scored.extend(text for (text,) in texts)
        return logits(texts)

    logits, started = victim.logits, time.perf_counter()
    with mock.patch.object(victim, "logits", noting):
        outcomes = list(attacker.attack(victim, [Example((t,), c, "") for t, c in rows]))
    seconds, queries = time.perf_counter() - started, sum(each.queries for each in outcomes)
    ids = sorted(scorer.tokenizer(scored[::4])["input_ids"], key=len)
    model, rates = _stock_model(victim), []
    for size in (16, 32, 128):
        parts = ({"input_ids": ids[start : start + size]} for start in range(0, len(ids), size))
        batches = [scorer.tokenizer.pad(part, return_tensors="pt") for part in parts]
        started = time.perf_counter()
        with torch.no_grad():
            for batch in batches:
                model(**batch)
        rates.append(len(ids) / (time.perf_counter() - started))
    return {
        "attack": name,
        "queries": queries,
        "queries a second": round(queries / seconds, 1),
        "the model alone": round(max(rates), 1),
        "share": round(queries / seconds / max(rates), 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    )
    parser.add_argument("--file", type=Path, default=SAMPLE, help="single texts and their labels")
    parser.add_argument("--examples", type=int, default=6, help="for the searches")
    parser.add_argument("--exact-examples", type=int, default=40)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    victim, examples = Victim(args.model, CPU), read_examples(args.file)
    indices = output_indices(examples, victim, {}, ())
    drawn = random.Random(0).sample(range(len(examples)), max(args.examples, args.exact_examples))
    rows = [(examples.texts[row][0], indices[examples.labels[row]]) for row in drawn]
    victim(["The first call pays for reading the weights."])
    exact = [measure_exact(name, victim, rows[: args.exact_examples]) for name in EXACT]
    rows = rows[: args.examples]
    results = [measure(name, victim, rows) for name in SUBSTITUTES.values()]
    words = sum(len(text.split()) for text, _ in rows) / len(rows)
    record = {"machine": describe_machine(CPU), "model": args.model, "mean_words": round(words, 1)}
    (args.out / "attacks-cpu.json").write_text(
        json.dumps({**record, "results": results, "exact": exact}, indent=1) + "\n"
    )
    for table in (results, exact):
        print(markdown_table(list(table[0]), [list(row.values()) for row in table]))


if __name__ == "__main__":
    main()
