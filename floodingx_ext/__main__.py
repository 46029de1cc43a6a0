"""The command line: ``floodingx``, or ``python -m floodingx_ext``."""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence

from floodingx_ext import __version__
from floodingx_ext._extras import install_advice

# Each command's module, the extra that it needs, and its summary.
_COMMANDS = {
    "train": ("finetune._commands.train", "train", "fine-tune a text classifier"),
    "find-level": ("finetune._commands.find_level", "train", "find a flood level in one plain run"),
    "inspect": ("finetune._commands.inspect", "train", "show how a data file is read"),
    "attack": ("robustness._commands.attack", "attack", "measure a classifier's robustness"),
    "table": (
        "robustness._commands.table",
        "attack",
        "train and attack a grid, for the paper's table",
    ),
    "info": ("_info", None, "show what was built, and each device's path"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # labels may not fit the locale
    parser = argparse.ArgumentParser(prog="floodingx", description="Flooding-X and its baselines.")
    parser.add_argument("--version", action="version", version=f"floodingx_ext {__version__}")
    commands = parser.add_subparsers(required=True, metavar="command")
    try:
        for name, (module_name, _, summary) in _COMMANDS.items():
            # Abbreviations would stop working whenever a flag is added.
            command = commands.add_parser(
                name, help=summary, description=f"{summary.capitalize()}.", allow_abbrev=False
            )
            if name in arguments[:1]:  # the others' extras need not be installed
                module = importlib.import_module(f"floodingx_ext.{module_name}")
                module.add_arguments(command)
                command.set_defaults(run=module.run)
        args, unknown = parser.parse_known_args(arguments)
        if unknown:
            _refuse(commands.choices.get(arguments[0], parser), unknown)
        args.run(args)
    except ModuleNotFoundError as error:
        extra = _COMMANDS[arguments[0]][1]
        return _fail(f"{arguments[0]} needs {error.name}. {install_advice(extra) if extra else ''}")
    except (ValueError, OSError) as error:
        return _fail(error)
    except KeyboardInterrupt:
        return 130
    return 0


def _refuse(command: argparse.ArgumentParser, unknown: list[str]) -> None:
    """argparse would show the usage of floodingx itself, not that of the command."""
    is_data = os.path.isfile(unknown[0]) and "--file" in command.format_usage()
    advice = ". A data file goes after --file." if is_data else ""
    command.error(f"unrecognized arguments: {' '.join(unknown)}{advice}")


def _fail(message: object) -> int:
    print(f"error: {message}", file=sys.stderr)
    return 1


if __name__ == "__main__":
    sys.exit(main())
