"""Checks that the classes' parts add up to the gradient that each parameter really received.

The sum of a Gram matrix's entries is the squared norm of the parts' sum, so the check costs one
read of the gradient. It catches a use that was missed or counted twice. It cannot catch rows that
were given to the wrong class, which only the graph's structure rules out.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from floodingx_ext._monitor.products import Products

# Of a squared norm. A GPU may multiply float32 as TF32.
_TOLERANCES = {torch.float64: 1e-6, torch.float32: 1e-3}
_TF32_TOLERANCE, _HALF_TOLERANCE = 1e-2, 1e-1
_MOST_WAITING_BYTES = 1 << 20


class Check(NamedTuple):
    """``failures`` holds 1 for each thing that failed, and NaN if the gradient overflowed."""

    failures: Tensor
    explain: Callable[[list[int]], str]  # from the places of the ones

    @classmethod
    def of_flag(cls, has_failed: Tensor, message: str) -> "Check":
        dtype = torch.float32 if has_failed.is_mps else torch.float64  # that of the dot products
        return cls(has_failed.reshape(1).to(dtype), lambda _: message)

    def error(self, failures: Tensor) -> ValueError | None:
        """``failures`` is this check's tensor, on the host."""
        places = [place for place, value in enumerate(failures.tolist()) if value == 1]
        return ValueError(self.explain(places)) if places else None


def raise_if_on_host(checks: list[Check]) -> None:
    """On any other device, the error waits for ``metrics``."""
    for check in checks:
        if check.failures.is_cpu and (error := check.error(check.failures)):
            raise error


class Received:
    """The sizes of the gradients that one backward pass gives the parameters."""

    def __init__(self, parameters: Mapping[str, Tensor], penalised: Collection[str]):
        self._parameters, self._penalised = parameters, penalised
        self._untitled = dict.fromkeys(parameters, ())
        self._products = Products(self._untitled)
        self._whole: dict[str, Tensor] = {}  # until the penalty's share is known
        self._waiting: dict[str, Tensor] = {}
        self._waiting_bytes = 0
        self._lock = threading.Lock()  # autograd has a thread for each device

    @contextlib.contextmanager
    def caught(self, names: Collection[str]) -> Iterator[None]:
        is_alone = not (torch.distributed.is_available() and torch.distributed.is_initialized())
        fresh, handles = [], []
        for name in names:
            parameter = self._parameters[name]
            if is_alone and parameter.grad is None and not parameter._post_accumulate_grad_hooks:
                fresh.append(name)  # its .grad will be what it received
            else:
                node = get_gradient_edge(parameter).node
                handles.append(node.register_prehook(functools.partial(self._catch, name)))
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()
        for name in fresh:
            self._note(name, self._parameters[name].grad)

    def _catch(self, name: str, grads: tuple[Tensor | None, ...]) -> None:
        with self._lock, torch._C.DisableTorchFunction():
            self._note(name, grads[0])
            self._waiting_bytes += self._parameters[name].nbytes
            # torch must copy a gradient that is still held, so only small ones wait.
            if self._waiting_bytes > _MOST_WAITING_BYTES:
                self._flush()

    def _note(self, name: str, grad: Tensor | None) -> None:
        if grad is not None:
            grad = grad.detach() if grad.requires_grad else grad
            (self._whole if name in self._penalised else self._waiting)[name] = grad

    def _flush(self) -> None:
        self._products.multiply(_alone(self._waiting))
        self._waiting, self._waiting_bytes = {}, 0

    def squares(self) -> list[Tensor]:
        """Return the squared norms, with a tensor for each device."""
        self._flush()
        whole = [grad.to_dense().float().square().sum() for grad in self._whole.values()]
        return [own.float() for own in self._products.sizes().values()] + whole

    def checks(
        self,
        parts: Products,
        penalties: Mapping[str, Tensor],
        dtypes: Collection[torch.dtype],
        explain: Callable[[list[str]], str],
    ) -> list[Check]:
        """``dtypes`` are those that the parts have passed through."""
        for name, grad in self._whole.items():
            self._waiting[name] = grad - penalties[name] if name in penalties else grad
        self._flush()
        taken_off = Products(self._untitled)
        taken_off.multiply(_alone(penalties))
        names, checks = list(self._parameters), []
        sizes = [products.sizes() for products in (parts, self._products, taken_off)]
        for device, like in (sizes[0] | sizes[1]).items():
            found = (own[device] if device in own else torch.zeros_like(like) for own in sizes)
            failures = _failures(*found, tolerance=_tolerance(dtypes, device))
            checks.append(Check(failures, lambda places: explain([names[i] for i in places])))
        return checks


def _alone(grads: Mapping[str, Tensor]) -> dict[str, list[Tensor]]:
    return {name: [torch.view_as_real(g) if g.is_complex() else g] for name, g in grads.items()}


def _tolerance(dtypes: Collection[torch.dtype], device: torch.device) -> float:
    def of(dtype: Any) -> float:
        if dtype.to_real() == torch.float32 and device.type != "cpu":
            return _TF32_TOLERANCE
        return _TOLERANCES.get(dtype.to_real(), _HALF_TOLERANCE)

    return max(of(dtype) for dtype in dtypes if dtype.is_floating_point or dtype.is_complex)


def _failures(parts: Tensor, received: Tensor, penalties: Tensor, *, tolerance: float) -> Tensor:
    """Each argument is a result of ``Products.sizes``."""
    wanted = received[:, 0]
    sizes = torch.maximum(parts.amax(1), wanted)
    # A gradient that is 0 but for rounding, as a key's bias has, is judged beside the others.
    allowed = tolerance * sizes + tolerance**2 / 10 * (sizes.sum() + penalties[:, 0])
    has_failed = (parts[:, 0] - wanted).abs() > allowed
    return wanted * 0 + has_failed  # NaN where the gradient is not finite
