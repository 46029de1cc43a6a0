"""Parses the command line, and turns errors into messages."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from floodingx_ext import __version__
from floodingx_ext._cli import commands
from floodingx_ext._utils import install_advice

# The extra that each command needs, and its summary.
_COMMANDS = {
    "compare": ("train", "find out whether a training method makes a classifier harder to attack"),
    "train": ("train", "fine-tune a text classifier"),
    "find-level": ("train", "find a flood level by training once without flooding"),
    "inspect": ("train", "show how a data file is read"),
    "attack": ("train", "attack a classifier and measure its accuracy under attack"),
    "table": ("attack", "train and attack a grid of models, and write the paper's table"),
    "info": (None, "show which kernels were built, and which one each device uses"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # labels may not fit the locale
    parser = argparse.ArgumentParser(prog="floodingx", description="Flooding-X and its baselines.")
    parser.add_argument("--version", action="version", version=f"floodingx_ext {__version__}")
    parsers = parser.add_subparsers(required=True, metavar="command")
    try:
        for name, (_, summary) in _COMMANDS.items():
            # Abbreviations would stop working whenever a flag is added.
            command = parsers.add_parser(
                name, help=summary, description=f"{summary.capitalize()}.", allow_abbrev=False
            )
            if name in arguments[:1]:  # the others' extras need not be installed
                run = getattr(commands, name.replace("-", "_"))(command)
        args, unknown = parser.parse_known_args(arguments)
        if unknown:
            _refuse(parsers.choices.get(arguments[0], parser), unknown)
        return run(**{k: v for k, v in vars(args).items() if v not in (None, [])}) or 0
    except ModuleNotFoundError as error:
        extra = "attack" if error.name == "textattack" else _COMMANDS[arguments[0]][0]
        message = f"{arguments[0]} needs {error.name}. {install_advice(extra) if extra else ''}"
    except (ValueError, OSError, ImportError) as error:
        message = str(error)
    except KeyboardInterrupt:
        return 130
    print(f"error: {message}", file=sys.stderr)
    return 1


def _refuse(command: argparse.ArgumentParser, unknown: list[str]) -> None:
    """argparse would show the usage of floodingx itself, not that of the command."""
    is_data = os.path.isfile(unknown[0]) and "--file" in command.format_help()
    advice = ". A data file goes after --file." if is_data else ""
    command.error(f"unrecognized arguments: {' '.join(unknown)}{advice}")
