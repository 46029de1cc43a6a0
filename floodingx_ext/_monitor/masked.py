"""The way that is exact for any model: one backward pass for each class, on its rows alone.

These passes follow the loop's own, and run only nodes that ``foreign.Repeats`` has let through.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from floodingx_ext._model import buffers_kept, random_state_kept
from floodingx_ext._monitor.forward import Forward
from floodingx_ext._monitor.graph import Place
from floodingx_ext._monitor.operators import communicates, each_operator
from floodingx_ext._monitor.rows import Layout
from floodingx_ext._monitor.watched import Watched
from floodingx_ext._utils import to_device

Grad = Callable[..., Sequence[Tensor | None]]  # as torch.autograd.grad

_ROOMY_PEAK, _LEAST_FACTOR = 2.0**8, 2.0**-8  # float16 ends at 2**16


class _WouldCommunicate(Exception):
    pass


@contextlib.contextmanager
def without_trace(forward: Forward, runs_users_code: bool) -> Iterator[None]:
    """Checkpointing runs layers again in each pass, BatchNorm and dropout among them."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(random_state_kept(forward.watched.parameters.values()))
        for tensor in forward.retaining:
            stack.callback(setattr, tensor, "grad", tensor.grad)
            tensor.grad = None
        if runs_users_code:
            stack.enter_context(buffers_kept(forward.watched.model))
            if torch.distributed.is_available() and torch.distributed.is_initialized():
                stack.enter_context(each_operator(_unless_it_communicates))
        yield


def _unless_it_communicates(operator: Any, args: Any, kwargs: Any) -> Any:
    if communicates(operator):  # ranks hold different numbers of classes, so it would not pair up
        raise _WouldCommunicate(operator)
    return operator(*args, **kwargs)


@contextlib.contextmanager
def failures_explained(watched: Watched, slow: Mapping[str, str]) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, _WouldCommunicate) as error:
        if isinstance(error, _WouldCommunicate):
            cause = "That would communicate with other ranks, which the monitor never repeats."
        elif "selective" in str(error):
            cause = "Selective checkpointing allows only one. Checkpoint without context_fn."
        elif "modified by an inplace operation" in str(error):
            cause = (
                "The loop's own pass has changed a tensor that they need, as an optimizer that "
                "steps in a hook does. Step after backward instead."
            )
        else:
            cause = f"torch could not run them: {error}"
        raise refusal(watched, slow, cause) from error


def refusal(watched: Watched, slow: Mapping[str, str], cause: str) -> ValueError:
    """``cause`` says why the passes that ``slow`` needs cannot run."""
    return ValueError(
        f"The gradient of {watched.listed(slow)} takes one more backward pass for "
        f"each class, because {next(iter(slow.values()))}. {cause}"
        f"{watched.advice_to_leave_out(slow)}"
    )


def pushed_down(
    grad: Grad, seeds: Mapping[Place, Tensor], entries: Sequence[Place], ends: Sequence[Tensor]
) -> Sequence[Tensor | None]:
    """Return what ``seeds`` give each entry, and each of ``ends`` without passing an entry."""

    def stop(number: int, grads: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
        return (*grads[:number], None, *grads[number + 1 :])

    with contextlib.ExitStack() as stack:
        for node, number in entries:  # a node's hooks run after its gradient has been captured
            stack.enter_context(node.register_prehook(functools.partial(stop, number)))
        inputs = [*_edges(entries), *ends]
        return grad(_edges(seeds), inputs, [*seeds.values()], retain_graph=True, allow_unused=True)


def float16_factor(sizes: Sequence[Tensor]) -> Tensor:
    """Return a power of two that makes room for opposed parts, which exceed their sum.

    ``sizes`` are the squared norms of the sums. Small gradients are left alone, or would underflow.
    """
    peak = torch.stack([to_device(own.max(), sizes[0].device) for own in sizes]).max().sqrt()
    return (_ROOMY_PEAK / peak).log2().floor().exp2().nan_to_num(1).clamp(_LEAST_FACTOR, 1).float()


def masked_parts(
    grad: Grad,
    outer: Mapping[Place, Tensor],
    layouts: Mapping[Place, Layout],
    parameters: Mapping[str, Tensor],
    factor: Tensor | None,
    retain_graph: bool,
) -> dict[str, Sequence[Tensor | None]]:
    """Return each parameter's gradients, in the order of the labels."""
    if factor is not None:
        outer = {place: g * to_device(factor, g.device) for place, g in outer.items()}
    by_class, inputs = [], list(parameters.values())
    classes = len(next(iter(layouts.values())).rows.labels)
    for place in range(classes):
        seeds = [layouts[entry].masked(whole, place) for entry, whole in outer.items()]
        retains = retain_graph or place < classes - 1
        parts = grad(_edges(outer), inputs, seeds, retain_graph=retains, allow_unused=True)
        by_class.append(parts if factor is None else [_divided(part, factor) for part in parts])
    return dict(zip(parameters, zip(*by_class, strict=True), strict=True))


def _edges(places: Any) -> list[GradientEdge]:
    return [GradientEdge(*place) for place in places]


def _divided(part: Tensor | None, factor: Tensor) -> Tensor | None:
    if part is None:
        return None
    return part.to(torch.promote_types(part.dtype, torch.float32)) / to_device(factor, part.device)
