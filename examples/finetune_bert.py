"""Fine-tune a BERT with flooding in a plain PyTorch loop, and watch gradient accordance."""

import argparse
import math
import random
import sys
from pathlib import Path

import torch
from labelled_text import SAMPLE, read_rows
from torch import Tensor
from torch.utils.data import DataLoader
from tqdm import tqdm
from transformers import AutoModelForSequenceClassification, AutoTokenizer, logging

from floodingx_ext import AccordanceMonitor, Flooding, flood

Batch = dict[str, Tensor]


def parse_arguments() -> argparse.Namespace:
    def level(text: str) -> str | float:
        return text if text == "auto" else float(text)

    def count(text: str) -> int:
        if int(text) < 1:
            raise ValueError(text)
        return int(text)

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--file", type=Path, default=SAMPLE, help="a table of texts and labels")
    parser.add_argument("--level", type=level, default=0.1, help="the flood level, or auto")
    parser.add_argument("--rows", type=count, help="use only this many rows, drawn at random")
    parser.add_argument("--epochs", type=count, help="default: 30 for the sample, else 3")
    parser.add_argument("--batch-size", type=count, help="default: 8 for the sample, else 32")
    parser.add_argument("--learning-rate", type=float, default=2e-4, help="2e-5 suits BERT-base")
    args = parser.parse_args()
    args.epochs = args.epochs or (30 if args.file == SAMPLE else 3)
    args.batch_size = args.batch_size or (8 if args.file == SAMPLE else 32)
    return args


def main(args: argparse.Namespace) -> None:
    torch.manual_seed(0)
    rows = read_rows(args.file)
    rows = random.Random(0).sample(rows, min(args.rows or len(rows), len(rows)))
    classes = sorted({label for _, label in rows})
    if len(classes) < 2:
        raise ValueError(f"The {len(rows)} rows used have one class, but a classifier needs two.")
    held_out = max(len(rows) // 5, 1)
    print(f"{len(rows) - held_out} rows to train on, {held_out} held out; classes {classes}")

    logging.set_verbosity_error()
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForSequenceClassification.from_pretrained(args.model, num_labels=len(classes))
    optimizer = torch.optim.AdamW(model.to(device).parameters(), args.learning_rate)
    monitor = AccordanceMonitor(model, every=4)

    def collate(chosen: list[tuple[str, str]]) -> Batch:
        texts = [text for text, _ in chosen]
        batch = tokenizer(texts, padding=True, truncation=True, max_length=128, return_tensors="pt")
        batch["labels"] = torch.tensor([classes.index(label) for _, label in chosen])
        return dict(batch.to(device))

    def loss_fn(batch: Batch) -> Tensor:
        loss: Tensor = model(**batch).loss
        return loss

    loader = DataLoader(rows[held_out:], args.batch_size, shuffle=True, collate_fn=collate)  # type: ignore[arg-type,var-annotated]
    validation = DataLoader(rows[:held_out], 64, collate_fn=collate)  # type: ignore[arg-type,var-annotated]
    auto = (
        Flooding(model, "auto", loss_fn=loss_fn, batches=loader) if args.level == "auto" else None
    )

    progress = tqdm(total=args.epochs * len(loader), unit="step", disable=None)
    for epoch in range(1, args.epochs + 1):
        model.train()
        losses = []
        for batch in loader:
            optimizer.zero_grad()
            with monitor(batch["labels"]):
                loss = loss_fn(batch)
                (auto(loss) if auto else flood(loss, args.level)).backward()
            optimizer.step()
            losses.append(loss.item())
            progress.update()

        model.eval()
        with torch.no_grad():
            right = sum(int((model(**b).logits.argmax(1) == b["labels"]).sum()) for b in validation)
        level = auto.level if auto else args.level
        progress.write(
            f"epoch {epoch:2}  raw loss {sum(losses) / len(losses):.3f}  "
            f"accordance {monitor.metrics().get('accordance', math.nan):+.3g}  "
            f"flood level {'not found' if level is None else format(level, '.3g')}  "
            f"held-out accuracy {right / held_out:.2f}"
        )
    progress.close()
    if auto:
        print(auto.search.result())


if __name__ == "__main__":
    try:
        main(parse_arguments())
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
