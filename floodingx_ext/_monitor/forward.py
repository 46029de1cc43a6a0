"""What the forward passes of one block have shown."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from floodingx_ext._monitor.gathers import Gathers
from floodingx_ext._monitor.graph import LEAF, Place, kind_of, place_of
from floodingx_ext._monitor.hooks import Table
from floodingx_ext._monitor.moves import Move
from floodingx_ext._monitor.provenance import Provenance
from floodingx_ext._monitor.rows import Batch
from floodingx_ext._monitor.rules import Rule
from floodingx_ext._monitor.watched import Watched


class Output(NamedTuple):
    tensor: Tensor
    shape: tuple[int, ...]
    version: int
    doubt: Callable[[], Tensor] | None  # see Gathers.doubt_about


class Forward:
    def __init__(self, watched: Watched, batch: Batch):
        self.watched, self.batch, self.size = watched, batch, batch.shape[0]
        self.provenance = Provenance(watched.contents)
        self.gathers = Gathers(self.size, self.provenance)
        self.outputs: dict[Place, Output] = {}
        self.rules: dict[Any, Rule] = {}  # for single nodes
        self.moves: dict[Any, Move] = {}
        # The vectors of whole numbers that a Function has used, by the number of its node.
        self.vectors: dict[int, list[Tensor]] = {}
        self.hooked: dict[Place, Table] = {}  # the tensors' hooks
        self.retaining: list[Tensor] = []
        self.has_shown_nodes = False  # to code that may have put hooks on them
        self.made_unseen: list[range] = []  # see Repeats
        self.was_called = self.was_called_whole = False

    def note_batch(self, tensors: list[Tensor]) -> None:
        self.provenance.note_batch(tensors)
        self.gathers.note_batch(tensors)

    def note_operands(self, number: int, operands: list[Tensor]) -> None:
        whole = (torch.int32, torch.int64)
        if vectors := [own for own in operands if own.ndim == 1 and own.dtype in whole]:
            self.vectors.setdefault(number, []).extend(vectors)

    def has_rows_first(self, output: Output) -> bool:
        """One-hot labels have the shape of the logits, so each token's label needs features."""
        leading = self.batch.shape
        is_deep_enough = len(leading) == 1 or len(output.shape) > len(leading)
        return is_deep_enough and output.shape[: len(leading)] == leading

    def note_results(self, results: list[Tensor], is_whole_model: bool) -> list[Tensor]:
        """Return those that are outputs. A weight, such as a parametrization's result, is none."""
        results = [t for t in results if t.grad_fn is not None and t.ndim and not t.is_nested]
        outputs = [t for t in results if not self.provenance.is_of_weights(t.grad_fn)]
        if is_whole_model and not outputs:  # its rows are parameters of its own
            outputs = results
        for tensor in outputs:
            self._note_output(tensor)
        self.was_called, self.was_called_whole = True, self.was_called_whole or is_whole_model
        return outputs

    def _note_output(self, tensor: Tensor) -> None:
        doubt = self.gathers.doubt_about(tensor)
        output = Output(tensor, tuple(tensor.shape), tensor._version, doubt)
        place = place_of(tensor)
        while kind_of(place[0]) != LEAF:
            self.outputs[place] = output
            # Accelerate returns a float32 copy of the logits that the model's own loss came from.
            if kind_of(place[0]) not in ("ToCopyBackward0", "CloneBackward0"):
                break
            place = place[0].next_functions[0]

    def rebased(self) -> set[Place]:
        """Return what autograd has put in place of outputs that are views, and were changed."""
        changed = (o.tensor for o in self.outputs.values() if o.tensor._version != o.version)
        return {place_of(view._base) for view in changed if view._base is not None}
