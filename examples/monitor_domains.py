"""Train a language model on several domains, plot how they agree, and weight them by that.

A domain's weight is proportional to 1 plus its mean denoised cosine with the other domains, as of
the last report. The rule shows how to weight domains without a second pass, and promises no gain.
"""

import argparse
import itertools
import random
from pathlib import Path
from typing import Any

import torch
from labelled_text import read_rows
from matplotlib.figure import Figure
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

from floodingx_ext import AccordanceMonitor, combine

Report = dict[str, tuple[float, float]]  # the denoised cosine of each pair, and its standard error


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="each domain's labelled texts")
    parser.add_argument("--names", nargs="+", help="the domains' names; by default the files'")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=180)
    parser.add_argument("--report-every", type=int, default=60, help="denoising needs at least 10")
    parser.add_argument("--rows", type=int, default=6, help="rows of each domain in a batch")
    parser.add_argument("--tokens", type=int, default=32, help="the most tokens of a text to use")
    parser.add_argument("--learning-rate", type=float, default=1e-6)
    parser.add_argument("--plot", type=Path, default=Path("runs/accordance-by-domain.png"))
    args = parser.parse_args()
    args.names = args.names or [file.stem for file in args.files]
    if not len(args.files) == len(args.names) == len(set(args.names)) > 1:
        parser.error("Give two or more files, and with --names a different name for each.")
    if args.rows < 2 or not 10 <= args.report_every <= args.steps:
        parser.error("Denoising needs --rows of 2 or more, and --report-every from 10 to --steps.")
    return args


def weights_from(pairs: dict[str, dict[str, float]]) -> dict[str, float]:
    """The weights have a mean of 1. A pair that is too noisy to tell counts as a cosine of 0."""
    cosines = torch.tensor([[row[other] for other in pairs] for row in pairs.values()])
    scores = 1 + cosines.nan_to_num(0).fill_diagonal_(0).sum(1) / (len(pairs) - 1)
    scores = scores.clamp(min=0.01)  # an estimate may fall below -1
    return dict(zip(pairs, (scores / scores.mean()).tolist(), strict=True))


def train(args: argparse.Namespace) -> tuple[dict[int, Report], dict[int, float]]:
    """Return the denoised pairs and the plain accordance, each by step."""
    torch.manual_seed(0)
    # A text that stood twice in a batch would pass its noise off as agreement.
    corpora = [sorted({text for text, _ in read_rows(file)}) for file in args.files]
    domains, draw = [name for name in args.names for _ in range(args.rows)], random.Random(0)
    logging.set_verbosity_error()
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model.get_input_embeddings().requires_grad_(False)  # nearly half of a small model
    optimizer = torch.optim.AdamW(model.to(device).train().parameters(), args.learning_rate)

    monitor = AccordanceMonitor(model, denoise=True, class_pairs=True, keep_gradients=True)
    weights, reports, plain = dict.fromkeys(args.names, 1.0), {}, {}
    for step in range(1, args.steps + 1):
        texts = [text for corpus in corpora for text in draw.sample(corpus, args.rows)]
        inputs = tokenizer(
            texts, padding=True, truncation=True, max_length=args.tokens, return_tensors="pt"
        ).to(device)
        targets = inputs.input_ids.masked_fill(inputs.attention_mask == 0, -100)
        optimizer.zero_grad()
        with monitor(domains, ends_step=True):
            model(**inputs, labels=targets).loss.backward()
        optimizer.zero_grad()  # the weighted sum takes the place of the plain one
        combine(monitor.grads, [weights[name] for name in monitor.labels], add_to=model)
        optimizer.step()
        if step % args.report_every == 0:
            plain[step] = monitor.metrics()["accordance"]
            pairs, errors = monitor.class_pairs or {}, monitor.class_pair_errors or {}
            reports[step] = {
                f"{one} and {other}": (pairs[one][other], errors[one][other])
                for one, other in itertools.combinations(pairs, 2)
            }
            weights = weights_from(pairs)
            print(f"step {step}  accordance {plain[step]:+.3f}")
            for title, (cosine, error) in reports[step].items():
                print(f"  {title}: denoised {cosine:+.3f}, standard error {error:.3f}")
            print("  weights:", ", ".join(f"{name} {own:.3f}" for name, own in weights.items()))
    print(monitor.explain())
    return reports, plain


def plot(reports: dict[int, Report], plain: dict[int, float], path: Path) -> None:
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes: Any = figure.subplots()
    steps = list(reports)
    for place, title in enumerate(reports[steps[0]]):
        cosines, errors = zip(*(report[title] for report in reports.values()), strict=True)
        apart = [step + place * steps[0] / 50 for step in steps]  # or the bars would overlap
        axes.errorbar(apart, cosines, [2 * error for error in errors], marker="o", label=title)
    axes.plot(steps, list(plain.values()), "k--", label="mean pair, not denoised")
    axes.axhline(0, color="grey", linewidth=0.5)
    axes.set(xlabel="step", xticks=steps, ylabel="denoised cosine, ±2 standard errors")
    figure.legend(loc="outside right upper", fontsize="small")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)
    print(f"Saved {path}")


if __name__ == "__main__":
    arguments = parse_arguments()
    plot(*train(arguments), arguments.plot)
