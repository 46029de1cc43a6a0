"""Runs a call outside torch.compile."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch._compile import _disable_dynamo

_Result = TypeVar("_Result")


# The kernels read real memory, so torch.compile has to step aside. Unlike torch.compiler.disable,
# this decorator does not load the compiler at import.
@_disable_dynamo
def uncompiled(function: Callable[..., _Result], *arguments: Any, **options: Any) -> _Result:
    return function(*arguments, **options)
