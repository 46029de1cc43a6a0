"""Runs compiled models uncompiled for a block, since a compiled graph hides its layers."""

import contextlib
import sys
import threading
import warnings
from collections.abc import Iterator

import torch

_WARNING = r"Using `torch\.compile\(module\)` when there are global hooks"

# The compiler's stance is that of the whole process, and blocks of several threads may overlap.
_lock, _stance = threading.Lock(), contextlib.ExitStack()
_blocks = 0


@contextlib.contextmanager
def eager() -> Iterator[None]:
    global _blocks
    if "torch._dynamo" not in sys.modules:
        yield
        return
    with _lock:
        if _blocks == 0:
            _stance.enter_context(torch.compiler.set_stance("force_eager"))
        _blocks += 1
        # Those hooks are ours. Each change of the filters would bring back warnings already shown.
        if not any(getattr(own[1], "pattern", None) == _WARNING for own in warnings.filters):
            warnings.filterwarnings("ignore", _WARNING)
    try:
        yield
    finally:
        with _lock:
            _blocks -= 1
            if _blocks == 0:
                _stance.close()
