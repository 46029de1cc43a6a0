"""What is known of code in the graph that is not torch's own, and whether it may run again.

An ``autograd.Function`` may write over what it saved, move a buffer or talk to other ranks.
"""

import functools
import json
from collections.abc import Collection, Mapping
from typing import Any, Literal, TypeAlias

import torch

from floodingx_ext._monitor.graph import Place, Subgraph, kind_of, saved_by
from floodingx_ext._monitor.kernels import kernel_of
from floodingx_ext._monitor.rules import Rule, by_row
from floodingx_ext._monitor.taps import TAP_NODE
from floodingx_ext._monitor.watched import Watched

Promise: TypeAlias = Literal["repeatable", "rowwise"]

REENTRANT_ADVICE = (
    "The model uses reentrant checkpointing, which hides its layers from the monitor. Pass "
    "use_reentrant=False to torch.utils.checkpoint, or in transformers "
    'gradient_checkpointing_kwargs={"use_reentrant": False}.'
)
IN_PLACE_ON_A_VIEW = "torch::autograd::CopySlices"

# These hand each gradient on as it is. Their arguments are their results, after so many others.
_IDENTITIES = {
    "_DDPSinkBackward": 1,
    "BackwardHookFunctionBackward": 0,
    "RegisterPostBackwardFunctionBackward": 1,
}


def checked_trust(trust: Mapping[str, Promise] | None) -> dict[str, str]:
    if trust is None:
        return {}
    if not isinstance(trust, Mapping) or not all(isinstance(name, str) for name in trust):
        raise TypeError(
            f'trust must be a dict by name, such as {{"MyFunction": "repeatable"}}, not {trust!r}.'
        )
    for name, promise in trust.items():
        if promise not in ("repeatable", "rowwise"):
            raise ValueError(f'trust[{name!r}] must be "repeatable" or "rowwise", not {promise!r}.')
    return dict(trust)


def function_name(node: Any) -> str | None:
    """Return the name of the Function, in Python or C++, whose backward a node runs."""
    if hasattr(node, "_forward_cls"):
        return None if kind_of(node) == TAP_NODE else str(node._forward_cls.__name__)
    is_of_cpp = kind_of(node) == "CppFunction" and "CppNode" in node.name()
    return node.name() if is_of_cpp else None


def is_reentrant_checkpoint(node: Any) -> bool:
    return kind_of(node) == "CheckpointFunctionBackward"


def handed_on(node: Any, output: int) -> list[tuple[int, Place]] | None:
    """If the node is an identity of torch's, return the position and place that it hands on to."""
    skipped = _IDENTITIES.get(kind_of(node))
    if skipped is None or not node._forward_cls.__module__.startswith("torch."):
        return None
    needed = [number for number, needs in enumerate(node.needs_input_grad[skipped:]) if needs]
    edges = [edge for edge in enumerate(node.next_functions) if edge[1][0] is not None]
    return [edge for number, edge in zip(needed, edges, strict=True) if number == output]


def rule_for(node: Any, name: str, trust: Mapping[str, str]) -> Rule | None:
    if kernel := kernel_of(node):
        return kernel.rule
    return by_row if trust.get(name) == "rowwise" and name != "SyncBatchNorm" else None


class Repeats:
    """The nodes that masked passes for ``names`` would run. It refuses if one may not run again.

    ``made_unseen`` holds ranges of the numbers of nodes that no call of torch has made.
    """

    def __init__(
        self, graph: Subgraph, names: Collection[str], watched: Watched, made_unseen: list[range]
    ):
        self._watched, self._names, self._made_unseen = watched, names, made_unseen
        leaves = graph.leaves()
        self.nodes = graph.leading_to(leaves[id(watched.parameters[name])] for name in names)
        self.runs_users_code = False
        self.trusted: dict[str, None] = {}
        blockers: dict[str, list[Any]] = {}
        for node in sorted(self.nodes, key=lambda node: node._sequence_nr()):
            for name in self._foreign_names(node):
                self.runs_users_code = True
                is_known = name == function_name(node) and kernel_of(node) is not None
                may_repeat = is_known or watched.trust.get(name) == "repeatable"
                if name and (not may_repeat or _never_again(node)):
                    blockers.setdefault(name, []).append(node)
                elif name:
                    self.trusted[name] = None
        if blockers:
            raise ValueError(self._refusal(blockers))

    @functools.cached_property
    def dtypes(self) -> set[torch.dtype]:
        return {result.dtype for node in self.nodes for result in node._input_metadata}

    def _foreign_names(self, node: Any) -> list[str]:
        """The name is empty where torch runs the code, as checkpointing does."""
        hooks = [record.unpack_hook for record in saved_by(node) if record.unpack_hook]
        names = ["" if _is_of_torch(hook) else hook_name(hook) for hook in hooks]
        if (name := function_name(node)) and handed_on(node, 0) is None:
            names.append(name)
        # An in-place Function on a view hides in such a node.
        is_on_a_view = node.name() == IN_PLACE_ON_A_VIEW
        if is_on_a_view and any(node._sequence_nr() in numbers for numbers in self._made_unseen):
            names.append(IN_PLACE_ON_A_VIEW)
        return names

    def _refusal(self, blockers: dict[str, list[Any]]) -> str:
        watched, nodes = self._watched, [node for own in blockers.values() for node in own]
        if any(map(is_reentrant_checkpoint, nodes)):
            return REENTRANT_ADVICE
        blocked = [name for name in watched.among(Subgraph(nodes).leaves()) if name in self._names]
        message = (
            f"To split the gradient of {watched.listed(blocked)} by class, the monitor would have "
            f"to run the backward of {' and '.join(blockers)} again for each class. "
        )
        if reasons := list(filter(None, map(_never_again, nodes))):
            return message + reasons[0] + watched.advice_to_leave_out(blocked)

        def keyword(promise: str) -> str:
            return f"trust={json.dumps({**watched.trust, **dict.fromkeys(blockers, promise)})}"

        message += (
            "It does not know that code. If running it again changes nothing, such as its saved "
            f"tensors or a buffer, pass {keyword('repeatable')}."
        )
        is_new = watched.trust.keys().isdisjoint(blockers)
        if is_new and all(function_name(own[0]) == name for name, own in blockers.items()):
            message += (
                " If it takes no parameter, and each row of its result depends only on the same "
                f"row of its inputs, {keyword('rowwise')} is faster and never runs it again."
            )
        return message + watched.advice_to_leave_out(blocked)


def _never_again(node: Any) -> str | None:
    if is_reentrant_checkpoint(node):
        return REENTRANT_ADVICE
    if function_name(node) == "SyncBatchNorm":
        return (
            "SyncBatchNorm communicates with the other ranks in its backward, so that is never "
            "done. Use plain BatchNorm, or keep SyncBatchNorm in evaluation mode."
        )
    return kernel.never_again if (kernel := kernel_of(node)) else None


def _is_of_torch(hook: Any) -> bool:
    return (getattr(hook, "__module__", None) or "").startswith("torch.")


def hook_name(hook: Any) -> str:
    return str(getattr(hook, "__qualname__", type(hook).__qualname__))
