"""Records which of torch's operators a hook applies to a gradient.

The hook itself runs once, on the step's own gradient. If it changes that, the record does the same
to each class's part, and has none of the hook's side effects.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from floodingx_ext._monitor.operators import communicates, each_operator
from floodingx_ext._monitor.provenance import operands_of


@dataclasses.dataclass(frozen=True)
class _Slot:
    """Stands for a tensor that comes from the gradient. Any other tensor is a constant."""

    number: int


@dataclasses.dataclass(frozen=True)
class _Before:
    """What a constant held before the hook wrote to it."""

    values: Tensor


class Trace:
    def __init__(self, hook: Callable[..., Any]):
        self.hook = hook
        self.changes = self.communicates = False
        self._steps: list[tuple[Any, Any, Any, Any]] = []
        self._slots: dict[int, tuple[_Slot, Tensor]] = {}  # holding a tensor keeps its id taken
        self._given: list[Tensor] = []

    def run(self, *grads: Any) -> Any:
        """Call the hook. Each argument is a gradient or a tuple, and it may replace the first."""
        self._given = operands_of(grads, {})
        self._arguments = _mapped(self._new_slot, grads)
        self._kinds = {self._slot_of(g): (g.shape, g.dtype, g.device) for g in self._given}
        with each_operator(self._record):
            result = self.hook(*grads)
        self._result = _mapped(self._slot_of, grads[0] if result is None else result)
        if result is not None:
            pairs = zip(_as_tuple(result), _as_tuple(grads[0]), strict=False)
            self.changes |= any(new is not old for new, old in pairs)
        self._slots, self._given = {}, []
        return result

    def replay(self, *grads: Any) -> Any:
        if not operands_of(grads, {}):
            return None
        values: dict[_Slot, Any] = {}
        _assign(values, self._arguments, _mapped(torch.clone, grads))
        for slot, (shape, dtype, device) in self._kinds.items():
            if values[slot] is None:
                values[slot] = torch.zeros(shape, dtype=dtype, device=device)

        def value_of(operand: Any) -> Any:
            if isinstance(operand, _Before):
                return operand.values.clone()
            return values[operand] if isinstance(operand, _Slot) else operand

        for operator, args, kwargs, slots in self._steps:
            _assign(values, slots, operator(*_mapped(value_of, args), **_mapped(value_of, kwargs)))
        return _mapped(value_of, self._result)

    def _record(self, operator: Any, args: Any, kwargs: Any) -> Any:
        self.communicates |= communicates(operator)
        name = operator.__name__.partition(".")[0]
        takes_only_the_shape = name.endswith("_like") or name.startswith("new_")
        if takes_only_the_shape or not any(id(t) in self._slots for t in operands_of(args, kwargs)):
            return operator(*args, **kwargs)
        written = _written(operator, args, kwargs)
        self.changes |= any(_overlap(one, other) for one in written for other in self._given)
        before = {id(t): _Before(t.clone()) for t in written if id(t) not in self._slots}
        operands = _mapped(lambda t: before.get(id(t)) or self._slot_of(t), (args, kwargs))
        result = operator(*args, **kwargs)
        # A comparison gives a constant, so that masking by it stays linear.
        results = operands_of([result], {}) or written
        if any(tensor.is_floating_point() or tensor.is_complex() for tensor in results):
            self._steps.append((operator, *operands, _mapped(self._new_slot, result)))
        return result

    def _new_slot(self, tensor: Tensor) -> _Slot:
        return self._slots.setdefault(id(tensor), (_Slot(len(self._slots)), tensor))[0]

    def _slot_of(self, tensor: Tensor) -> Any:
        return self._slots[id(tensor)][0] if id(tensor) in self._slots else tensor


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(_mapped(function, v) for v in value)
    if isinstance(value, dict):
        return {key: _mapped(function, item) for key, item in value.items()}
    return function(value) if isinstance(value, (Tensor, _Slot, _Before)) else value


def _assign(values: dict[_Slot, Any], slots: Any, results: Any) -> None:
    if isinstance(slots, _Slot):
        values[slots] = results
    elif isinstance(slots, (list, tuple)):
        for slot, result in zip(slots, results, strict=True):
            _assign(values, slot, result)


def _as_tuple(value: Any) -> Sequence[Any]:
    return value if isinstance(value, (list, tuple)) else (value,)


def _written(operator: Any, args: Any, kwargs: Any) -> list[Tensor]:
    declared = operator._schema.arguments
    given = dict(zip((argument.name for argument in declared), args, strict=False)) | kwargs
    targets = (a.name for a in declared if a.alias_info and a.alias_info.is_write)
    return operands_of([given.get(name) for name in targets], {})


def _overlap(one: Tensor, other: Tensor) -> bool:
    if one.layout != torch.strided or other.layout != torch.strided:
        return one is other
    return one.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()
