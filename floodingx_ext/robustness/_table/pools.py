"""Which seeds of a method may share a row."""

from collections.abc import Sequence

from floodingx_ext.robustness._table.folder import METHOD_TITLES, Run, has_same_conditions


def pools(seeds: Sequence[Run]) -> list[list[Run]]:
    """Keep apart seeds with other settings, and sound seeds from flawed ones."""
    found: list[list[Run]] = []
    for run in sorted(seeds, key=lambda run: not run.attacks):  # unfinished ones join the first
        pool = next((pool for pool in found if _may_pool(run, pool[0])), None)
        if pool is None:
            found.append([run])
        else:
            pool.append(run)
    return found


def _may_pool(run: Run, other: Run) -> bool:
    if not (run.attacks and other.attacks):
        return True
    shared = run.attacks.keys() & other.attacks.keys()
    return (
        _training(run) == _training(other)
        and bool(run.flaws) == bool(other.flaws)
        and all(has_same_conditions(run.attacks[name], other.attacks[name]) for name in shared)
    )


def _training(run: Run) -> object:
    assert run.description is not None
    free = ("seed", "micro_batch_size", *(() if run.method == "flooding" else ("level",)))
    settings = {k: v for k, v in run.description["settings"].items() if k not in free}
    return settings, run.description["data"]["train"]["sha256"]


def pool_title(pool: Sequence[Run], is_all: bool) -> str:
    title = METHOD_TITLES[pool[0].method]
    if is_all:
        return title + (f" ({len(pool)} seeds)" if len(pool) > 1 else "")
    numbers = ", ".join(str(seed) for seed in sorted(run.seed for run in pool))
    return f"{title} (seed{'s' * (len(pool) > 1)} {numbers})"
