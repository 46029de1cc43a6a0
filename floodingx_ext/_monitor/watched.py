"""The model under watch, and the words in which errors name its parameters."""

import json
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

_NAMES_SHOWN, _PREFIXES_SHOWN = 3, 8


class Contents(NamedTuple):
    """The ids of what a model holds. One quick walk finds them, since each step needs them anew."""

    modules: set[int]
    parameters: dict[int, bool]  # whether each requires a gradient
    buffers: set[int]

    @classmethod
    def of(cls, model: torch.nn.Module) -> "Contents":
        found, pending = cls(set(), {}, set()), [model]
        while pending:
            if id(module := pending.pop()) in found.modules:
                continue
            found.modules.add(id(module))
            pending += [child for child in module._modules.values() if child is not None]
            for parameter in module._parameters.values():
                found.parameters[id(parameter)] = parameter is not None and parameter.requires_grad
            found.buffers.update(map(id, module._buffers.values()))
        return found


class Watched:
    """``sharded`` holds the modules of FSDP2 by their names."""

    def __init__(
        self,
        model: torch.nn.Module,
        contents: Contents,
        parameters: Mapping[str, Tensor],
        trust: Mapping[str, str],
        sharded: Mapping[str, torch.nn.Module],
    ):
        self.model, self.contents, self.trust, self.sharded = model, contents, trust, sharded
        self.parameters = dict(parameters)
        self.names = {id(parameter): name for name, parameter in parameters.items()}

    def adopt(self, name: str, parameter: Tensor) -> None:
        """Let a new parameter stand for the one that had this name when the step began."""
        if id(parameter) not in self.contents.parameters:
            self.contents.parameters[id(parameter)] = parameter.requires_grad
            if name in self.parameters:
                self.names.pop(id(self.parameters[name]))
                self.parameters[name], self.names[id(parameter)] = parameter, name

    def among(self, ids: Collection[int]) -> list[str]:
        return [name for key, name in self.names.items() if key in ids]

    def listed(self, names: Collection[str]) -> str:
        ordered = [repr(name) for name in self.parameters if name in names]
        more = len(ordered) - _NAMES_SHOWN
        return ", ".join(ordered[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")

    def advice_to_leave_out(self, names: Collection[str]) -> str:
        """Return a sentence that shows how to watch the other parameters, if there are any."""
        kept = {name: None for name in self.parameters if name not in names}
        others = (name for name, _ in self.model.named_parameters() if name not in kept)
        too_wide = {prefix for name in others for prefix in _prefixes(name)}
        shortest = (next(p for p in _prefixes(name) if p not in too_wide) for name in kept)
        if not (prefixes := list(dict.fromkeys(shortest))):
            return ""
        shown = json.dumps(prefixes[:_PREFIXES_SHOWN], ensure_ascii=False)
        return f" You can also watch only other parameters, as with parameters={shown}."


def _prefixes(name: str) -> Iterable[str]:
    path = name.split(".")
    return (".".join(path[:length]) for length in range(1, len(path) + 1))
