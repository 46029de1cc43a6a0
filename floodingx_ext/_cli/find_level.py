"""The ``find-level`` command."""

import shlex
from argparse import ArgumentParser, Namespace

from floodingx_ext._cli import flags
from floodingx_ext._cli.train import carry_out
from floodingx_ext._training import LevelResult
from floodingx_ext.data import DataSource, ReadOptions
from floodingx_ext.finetune import METHOD_DEFAULTS, PLOT, SEARCH, Settings, draw_search


def add_arguments(parser: ArgumentParser) -> None:
    parser.set_defaults(method=SEARCH)
    flags.add_training_flags(parser, [SEARCH])


def run(args: Namespace) -> None:
    if (result := carry_out(args)) is None:
        return
    search = result["search"]
    draw_search(result["readings"], search, args.output / PLOT)
    print(LevelResult(**{k: v for k, v in search.items() if k != "threshold"}, history=()))
    if search["source"] is None:
        print("If training loss was still high, try more --epochs or a higher --learning-rate.")
    print(f"The curves are in {args.output / PLOT}, and the unflooded model in {args.output}.")
    if search["source"] is not None:
        print(f"Next, run:\n  {_next_command(args, search['level'])}")


def _next_command(args: Namespace, level: float) -> str:
    search_only = METHOD_DEFAULTS[SEARCH].keys() - METHOD_DEFAULTS["flooding"].keys()
    values = {
        **flags.given(args, Settings),
        **flags.given(args, DataSource),
        **flags.given(args, ReadOptions),
        **({"device": args.device} if args.device else {}),
        "method": "flooding",
        "level": f"{level:.3g}",
        "output": args.output.resolve().with_name(f"{args.output.resolve().name}-{level:.3g}"),
    }
    if args.output.name not in ("", ".."):
        values["output"] = args.output.with_name(values["output"].name)
    words = flags.as_flags({name: values[name] for name in values if name not in search_only})
    return shlex.join(["floodingx", "train", *words])
