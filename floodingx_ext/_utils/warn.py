"""Warnings that point at the user's line, however deep they arise."""

import itertools
import sys
import traceback
import warnings


def warn_caller(message: str) -> None:
    modules = (
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe())
    )
    ours = itertools.takewhile(lambda name: name.startswith("floodingx_ext."), modules)
    warnings.warn(message, stacklevel=len(list(ours)) + 1)
