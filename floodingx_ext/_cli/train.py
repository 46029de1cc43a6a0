"""The ``train`` command."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

import torch

from floodingx_ext._cli import flags
from floodingx_ext._runs import join_team
from floodingx_ext.data import load_splits
from floodingx_ext.finetune import TRAINING_METHODS, Settings, make_settings, train


def add_arguments(parser: ArgumentParser) -> None:
    flags.add_flags(parser, "the method", "method")
    flags.add_training_flags(parser, TRAINING_METHODS)


def run(args: Namespace) -> None:
    args.method = args.method or ("flooding-x" if args.level is None else "flooding")
    if (result := carry_out(args)) is None:
        return
    if "search" in result:
        level, explanation = result["flood_level"], result["search"]["explanation"]
        if level is None:
            print(f"This run was never flooded, so it equals plain training. {explanation}")
            print("To see the curves and get a level for a second run, use find-level.")
        else:
            print(f"Flooded at {level:.3g}. {explanation}")
    loss = result["validation_loss"]
    print(
        f"Validation accuracy {result['accuracy']:.1%}, loss "
        f"{'not finite' if loss is None else format(loss, '.3f')}. The model is in {args.output}."
    )


def carry_out(args: Namespace) -> dict[str, Any] | None:
    """Train as ``args`` say, and fill in ``args.output``. Only rank 0 gets the result."""
    settings = make_settings(**flags.given(args, Settings))
    splits = load_splits(flags.data_source(args))
    args.output = args.output or Path("runs", f"{args.dataset or args.file.stem}-{args.method}")
    with join_team(args.device) as team:
        if team.is_rank_zero:
            for role, examples in (("Training", splits.train), ("Validation", splits.validation)):
                print(examples.summary(f"{role}, from {examples.source}"), file=sys.stderr)
        try:
            result = train(
                settings,
                splits,
                args.output,
                team,
                overwrite=args.overwrite,
                checkpoint_every=args.checkpoint_every,
            )
        except torch.OutOfMemoryError as error:
            raise ValueError(
                f"{team.device} ran out of memory. Set --micro-batch-size, or lower --max-length."
            ) from error
    if team.is_rank_zero and result.get("was_finished"):
        print(f"{args.output} already holds this run, finished.", file=sys.stderr)
    return result if team.is_rank_zero else None
