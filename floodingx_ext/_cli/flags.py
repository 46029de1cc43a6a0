"""Derives a command's flags from its options. A flag that is not given is None."""

from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction
from collections.abc import Collection, Iterator
from typing import Any

from floodingx_ext._options import ON_OR_OFF, SWITCH, Option, Signature, flag, options_of

_FIRST = {"file", "model", "output", "epochs", "learning_rate", "batch_size", "edits", "examples"}
_FIRST |= {"method", "methods", "level", "levels", "seeds", "attack", "attacks"}


def add_flags(parser: ArgumentParser, signature: Signature, files: Collection[str] = ()) -> None:
    """``files`` names the flags that stand for the arguments ``data`` and ``validation``."""
    names = {*signature.options(), *files}
    parser.usage = f"{parser.format_usage().removeprefix('usage: ').strip()} [flags]"
    has_methods = bool(names & {"method", "methods"})
    first = parser.add_argument_group("for a first run")
    for title, owner in signature.sections.items():
        section = parser.add_argument_group(title)
        for name, option in options_of(owner).items():
            if name in names:
                notes = _notes(option, signature.defaults.get(name), has_methods)
                text = " ".join([option.help, *notes])
                group = first if name in _FIRST else section
                group.add_argument(flag(name), help=text.replace("%", "%%"), **_behaviour(option))


def _behaviour(option: Option) -> dict[str, Any]:
    def parse(text: str) -> Any:
        try:
            return option.kind.parse(text)
        except ValueError as error:
            raise ArgumentTypeError(error) from None

    if option.kind in (SWITCH, ON_OR_OFF):
        action = "store_true" if option.kind == SWITCH else BooleanOptionalAction
        return {"action": action, "default": None}
    several = {"nargs": "+", "action": "extend"} if isinstance(option.default, tuple) else {}
    return {"type": parse, "metavar": option.kind.placeholder, **several}


def _notes(option: Option, own_default: Any, has_methods: bool) -> Iterator[str]:
    if option.kind.choices:
        yield f"The choices are {', '.join(map(str, option.kind.choices))}."
    if has_methods and option.methods:
        yield f"It belongs to {', '.join(option.methods)}."
    default = option.default if own_default is None else own_default
    if default not in (None, ()) and option.kind != SWITCH:
        shown = " ".join(map(str, default)) if isinstance(default, tuple) else default
        exceptions = option.exceptions if has_methods and own_default is None else {}
        yield f"(default: {shown}{''.join(f'; {v} for {m}' for m, v in exceptions.items())})"
