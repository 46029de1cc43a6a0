"""Runs a call outside torch.compile."""

from collections.abc import Callable
from typing import Any, TypeVar

try:  # unlike its public twin, this decorator does not load the compiler at import
    from torch._compile import _disable_dynamo as disable
except ImportError:
    from torch.compiler import disable  # type: ignore[no-redef]

_Result = TypeVar("_Result")


# The kernels read real memory, so torch.compile has to step aside.
@disable
def uncompiled(function: Callable[..., _Result], *arguments: Any, **options: Any) -> _Result:
    return function(*arguments, **options)
