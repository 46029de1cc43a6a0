"""The parameters to take gradients of, and their groups."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from floodingx_ext._accordance import is_sharded
from floodingx_ext._utils import check_model, chosen_names

Parameters: TypeAlias = (
    torch.nn.Module | Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Mapping[str, Tensor]
)
Patterns: TypeAlias = str | Iterable[str]
Groups: TypeAlias = Literal["layers"] | Mapping[str, Patterns]

# PEFT and torch's parametrizations put modules of their own between a layer and its parameters.
_ADAPTERS = re.compile(
    r"\.(modules_to_save\.[^.]+|original_module)(?=\.)"
    r"|\.(lora_[^.]+|base_layer|parametrizations)(\.[^.]+)*(?=\.[^.]+$)"
)


def unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    return model.get_submodule("module") if isinstance(model, DistributedDataParallel) else model


def trainable_parameters(parameters: Parameters, takes_shards: bool = False) -> dict[Any, Tensor]:
    """Return each parameter that needs a gradient once, by its name or else by its position."""
    items: Iterable[Any] = parameters  # type: ignore[assignment]
    if isinstance(parameters, torch.nn.Module):
        items = unwrapped(parameters).named_parameters()
    elif isinstance(parameters, Mapping):
        items = parameters.items()
    elif isinstance(parameters, Tensor):
        items = [parameters]
    found: dict[int, tuple[Any, Tensor]] = {}
    for index, item in enumerate(items):
        name, parameter = item if isinstance(item, tuple) and len(item) == 2 else (index, item)
        if not isinstance(parameter, Tensor):
            raise TypeError(f"parameters[{name!r}] is a {type(parameter).__name__}, not a tensor.")
        if (is_sharded(parameter) and not takes_shards) or getattr(
            parameter, "_fsdp_flattened", False
        ):
            raise TypeError(
                f"parameters[{name!r}] is sharded by FSDP, which gives gradients only through "
                "backward. Run one backward per class on every rank, and pass clones of .grad to "
                "accordance."
            )
        if parameter.requires_grad:
            found.setdefault(id(parameter), (name, parameter))
    if not found:
        raise ValueError(
            "parameters holds no tensor that requires a gradient. "
            "An iterator such as model.parameters() can be used only once."
        )
    return dict(found.values())


def watched_parameters(
    model: torch.nn.Module, patterns: Patterns | None, takes_shards: bool = False
) -> dict[str, Tensor]:
    check_model(model)
    trainable = trainable_parameters(model, takes_shards)
    if patterns is None:
        return trainable
    return {name: trainable[name] for name in chosen_names(list(trainable), patterns, "parameters")}


def names_by_group(
    names: Sequence[str], groups: Groups, all_names: Sequence[str] = ()
) -> dict[str, list[str]]:
    """``all_names`` are those of the whole model, where ``names`` are only some of them."""
    if isinstance(groups, Mapping):
        return {
            title: chosen_names(names, own, f"groups[{title!r}]") for title, own in groups.items()
        }
    if groups != "layers":
        raise ValueError(f'groups must be "layers" or a dict of patterns by name, not {groups!r}.')
    # The modules that hold every parameter only wrap the model, and so name no layer.
    paths = {name: _ADAPTERS.sub("", name).split(".") for name in (*all_names, *names)}
    levels = zip(*(path[:-1] for path in paths.values()), strict=False)
    depth = len(list(itertools.takewhile(lambda level: len(set(level)) == 1, levels)))
    layers: dict[str, list[str]] = {}
    for name in names:
        layers.setdefault(".".join(_layer_of(paths[name], depth)), []).append(name)
    return layers


def _layer_of(path: list[str], depth: int) -> list[str]:
    """Return the path up to its first number below ``depth``, or else the module that owns it."""
    for place in range(depth, len(path) - 1):
        if path[place].isdigit():
            return path[: place + 1]
    return path[: max(len(path) - 1, depth + 1)]
