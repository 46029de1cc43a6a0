"""Measures whether the losses of a batch's parts add up to the loss of the whole batch."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from floodingx_ext._training.denominators import is_total_of, read_loss
from floodingx_ext._training.isolation import random_state_kept, with_eager_gradients
from floodingx_ext._utils import to_host, warn_caller

CALLS_BETWEEN_CHECKS = 100

# Whatever couples the rows changes the gradients of the last parameters, which are cheap to take.
_COMPARED_PARAMETERS = 8
_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout)
_DROPOUT_ARGUMENT = {  # its position and its name
    **dict.fromkeys((*_DROPOUTS, F.feature_alpha_dropout, torch.dropout), (1, "p")),
    F.scaled_dot_product_attention: (4, "dropout_p"),
    F.multi_head_attention_forward: (10, "dropout_p"),
}
_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)  # their one float is dropout
_TOLERANCES = {torch.bfloat16: 3e-2, torch.float16: 5e-3, torch.float32: 1e-4}
_TOLERANCE_WITH_TF32 = 5e-3


class _WithoutDropout(TorchFunctionMode):
    """Not eval mode, which would also hide whatever couples the rows in training alone."""

    tolerance = 1e-6  # rises with the coarsest dtype that the loss is computed in

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = list(args), dict(kwargs or {})
        position, name = _DROPOUT_ARGUMENT.get(func, (len(args), None))
        if name in kwargs:
            kwargs[name] = 0.0
        elif position < len(args):
            args[position] = 0.0
        elif func in _RECURRENT:
            args = [0.0 if isinstance(value, float) else value for value in args]
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and result.requires_grad:
            least = _TOLERANCE_WITH_TF32 if result.is_cuda else 0
            self.tolerance = max(self.tolerance, least, _TOLERANCES.get(result.dtype, 0))
        return result


def parts_add_up(
    loss_of: Callable[[list[int]], Tensor], parts: Sequence[list[int]], parameters: Sequence[Tensor]
) -> bool:
    """Compare the whole batch's loss and gradient with the weighted sum of those of its parts."""
    mode, compared = _WithoutDropout(), parameters[-_COMPARED_PARAMETERS:]
    denominators, results = [], []
    with random_state_kept(parameters), with_eager_gradients():
        for rows in [sorted(row for part in parts for row in part), *parts]:
            with mode:
                loss = loss_of(rows)
            value, denominator = read_loss(loss, len(rows))
            if denominator is None:
                return False
            grads = to_host(_gradients(loss, compared))
            flat = torch.cat([g.to_dense().flatten().double() for g in grads if g is not None])
            denominators.append(denominator)
            results.append((flat.new_tensor([value]), flat))
    whole, *own = denominators
    if not is_total_of(whole, own):
        return False
    for expected, *found in zip(*results, strict=True) if whole.value else ():
        terms = [d.value / whole.value * x for d, x in zip(own, found, strict=True) if d.value]
        if not (sum(terms) - expected).norm() <= mode.tolerance * sum(x.norm() for x in terms):
            return False
    return True


def _gradients(loss: Tensor, parameters: Sequence[Tensor]) -> Sequence[Tensor]:
    # Checkpointing would run its layers again with dropout, so their parameters are left out.
    for first in range(len(parameters)):
        with contextlib.suppress(RuntimeError):
            compared = parameters[first:]
            return torch.autograd.grad(loss, compared, retain_graph=True, materialize_grads=True)
    return [loss.new_zeros(1)]


class Checks:
    """Remembers, for each form of loss on one model, whether its parts were found to add up."""

    _by_model: Any = WeakTensorKeyDictionary()

    def __init__(self) -> None:
        self._found: dict[Hashable, tuple[bool, int]] = {}

    @classmethod
    def of(cls, parameter: Tensor) -> "Checks":
        checks: Checks = cls._by_model.setdefault(parameter, cls())
        return checks

    def known(self, form: Hashable) -> bool | None:
        return self._found[form][0] if form in self._found else None

    def adds_up(self, form: Hashable, measure: Callable[[], bool]) -> bool:
        """Measure at the first call, and now and then again, since one batch may hide a fault."""
        did_add_up, calls = self._found.get(form, (True, 0))
        adds_up = did_add_up and (calls % CALLS_BETWEEN_CHECKS > 0 or measure())
        if calls and did_add_up and not adds_up:
            warn_caller(
                "The parts of this batch do not add up to its loss, though those of an earlier "
                f"batch did. Up to {CALLS_BETWEEN_CHECKS} steps may have been inexact. From here "
                "on, the loss is no longer taken to add up."
            )
        self._found[form] = adds_up, calls + 1
        return adds_up
