"""Guards on the private names of other libraries, which any release may rename."""

import contextlib
from collections.abc import Iterator
from typing import Any


def require(owner: object, *names: str) -> None:
    """Fail unless the names exist. Setting a name that is gone would silently do nothing."""
    for name in names:
        if not hasattr(owner, name):
            title = getattr(owner, "__name__", type(owner).__name__)
            raise ImportError(
                f"floodingx_ext relies on {title}.{name}, which the installed release of that "
                "library does not have. Upgrade floodingx_ext, or install an earlier release of "
                "the library."
            )


def private(owner: object, name: str) -> Any:
    require(owner, name)
    return getattr(owner, name)


@contextlib.contextmanager
def replaced(owner: object, **values: object) -> Iterator[None]:
    """Give attributes that ``owner`` already has other values for a while."""
    require(owner, *values)
    with contextlib.ExitStack() as stack:
        for name, value in values.items():
            if name in vars(owner) or not callable(getattr(owner, name)):
                stack.callback(setattr, owner, name, getattr(owner, name))
            else:  # a method, which must not stay bound in the instance
                stack.callback(delattr, owner, name)
            setattr(owner, name, value)
        yield
