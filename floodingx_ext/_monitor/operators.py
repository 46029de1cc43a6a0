"""Shows a function each of torch's operators that some code calls."""

import functools
from collections.abc import Callable
from typing import Any


def each_operator(handle: Callable[[Any, Any, Any], Any]) -> Any:
    """Return a context in which ``handle(operator, args, kwargs)`` runs in each one's place."""
    return _mode_class()(handle)


def communicates(operator: Any) -> bool:
    return "c10d" in operator.namespace


@functools.cache
def _mode_class() -> Any:
    from torch.utils._python_dispatch import TorchDispatchMode

    class EachOperator(TorchDispatchMode):
        def __init__(self, handle: Callable[[Any, Any, Any], Any]):
            super().__init__()
            self._handle = handle

        def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            return self._handle(func, args, kwargs or {})

    return EachOperator
