"""The hooks on a model's gradients, which run in the loop's own backward pass and in no other.

torch keeps each tensor's and each node's hooks in a dict, whose entries are swapped for a pass.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from floodingx_ext._monitor.fsdp import is_its_hook
from floodingx_ext._monitor.graph import LEAF, kind_of
from floodingx_ext._monitor.traces import Trace

Table: TypeAlias = dict[int, Callable[..., Any]]


def tables_on(nodes: Iterable[Any], own: Callable[..., Any]) -> list[Table]:
    """Return the tables of the nodes' hooks, which only a new hook's handle shows."""
    tables = []
    for node in nodes:
        for register in (
            (node.register_prehook, node.register_hook) if kind_of(node) != LEAF else ()
        ):
            with register(own) as handle:
                table = handle.hooks_dict_ref()
            if any(hook != own for hook in table.values()):
                tables.append(table)
    return tables


class Hooks:
    def __init__(self, tables: list[Table]):
        self.tables = tables
        self._changing: dict[int, list[Trace]] = {}  # by the id of their table

    @property
    def changing(self) -> list[Trace]:
        """The calls that have changed a gradient."""
        return [trace for traces in self._changing.values() for trace in traces]

    @contextlib.contextmanager
    def recorded(self) -> Iterator[None]:
        originals = [(table, dict(table)) for table in self.tables]
        for table, hooks in originals:
            table.update(
                {
                    k: functools.partial(self._call, table, h)
                    for k, h in hooks.items()
                    if not is_its_hook(h)
                }
            )
        try:
            yield
        finally:
            for table, hooks in originals:  # a hook may have removed itself
                table.update({key: hook for key, hook in hooks.items() if key in table})

    @contextlib.contextmanager
    def replayed(self, tables: Iterable[Table]) -> Iterator[None]:
        """Leave in these tables only what their hooks did to the gradient."""
        with contextlib.ExitStack() as stack:
            for table in tables:
                replays = [trace.replay for trace in self._changing.get(id(table), ())]
                stack.enter_context(holding(table, replays))
            yield

    def _call(self, table: Table, hook: Callable[..., Any], *grads: Any) -> Any:
        trace = Trace(hook)
        result = trace.run(*grads)
        if trace.changes:
            self._changing.setdefault(id(table), []).append(trace)
        return result


@contextlib.contextmanager
def holding(table: Table, hooks: Iterable[Callable[..., Any]] = ()) -> Iterator[None]:
    before = dict(table)
    table.clear()
    table.update({-1 - number: hook for number, hook in enumerate(hooks)})
    try:
        yield
    finally:
        table.clear()
        table.update(before)
