"""Trains and attacks models, each in a folder of its own, for ``table`` and ``compare``."""

import dataclasses
import functools
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from floodingx_ext._runs import (
    RESULT,
    FolderInUseError,
    NeedsOverwriteError,
    Processes,
    RunOptions,
    choose_device,
)
from floodingx_ext.finetune._train import (
    FIRST_RUN,
    Settings,
    StoredRun,
    level_in,
    readings_in,
    run_search,
    run_training,
)
from floodingx_ext.robustness._attacks.kinds import AttackSettings, ResourcePaths
from floodingx_ext.robustness._attacks.resources import Resources
from floodingx_ext.robustness._attacks.run import AttackRun, why_no_figure
from floodingx_ext.robustness._attacks.targets import Targets
from floodingx_ext.robustness._grid.folder import MODEL, failure_file, has_separate_search
from floodingx_ext.robustness._grid.tasks import PlannedModel
from floodingx_ext.robustness._victims.victim import Victim


def one_process(command: str, run: RunOptions) -> Processes:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise ValueError(
            f"{command} does not run under torchrun. Start it once per --device instead."
        )
    return Processes(choose_device(run.device))


class Grid:
    """A run or an attack that fails is recorded and the rest go on, unless ``is_strict``."""

    def __init__(
        self,
        attacks: Sequence[AttackSettings],
        paths: ResourcePaths,
        processes: Processes,
        *,
        is_strict: bool = False,
        overwrite: bool = False,
        after_each_task: Callable[[], object] = lambda: None,
    ):
        self.resources = Resources(attacks, paths, processes.device)
        self._processes, self._after_each_task = processes, after_each_task
        self._is_strict, self._overwrite = is_strict, overwrite
        self.failures: list[str] = []
        self._left_to_others: list[Path] = []
        self._done: set[Path] = set()  # by this call
        self._seconds: dict[str, float] = {}  # of the latest training, and of each attack

    def fill(self, models: Sequence[PlannedModel], examples: int) -> None:
        plan = {each.place_of(name): name for each in models for name in each.task_names}
        for planned in sorted(models, key=lambda each: each.seed):  # a whole seed shows the most
            victim = functools.cache(functools.partial(planned.victim, self._processes.device))
            for name in planned.task_names:
                if (path := planned.place_of(name)) in self._done:
                    continue
                self._announce(plan, path)
                if name != MODEL:
                    attack = next(each for each in planned.attacks if each.attack == name)
                    work = functools.partial(
                        self._attack, victim, planned.targets, attack, examples
                    )
                    self._attempt(path, work)
                elif not self._attempt(path, functools.partial(self._train, planned)):
                    break

    def check_nothing_is_left(self) -> None:
        if self._left_to_others:
            raise ValueError(
                f"Another process was working on {self._left_to_others[0]}. When it has ended, the "
                "same command gives the verdict."
            )

    def search(self, plain: PlannedModel, settings: Settings) -> dict[str, Any]:
        """Return the range and the readings of a plain run that has finished."""
        settings, splits = dataclasses.replace(settings, seed=plain.seed), plain.trained.splits
        path = plain.folder / FIRST_RUN
        work = functools.partial(run_search, settings, splits, path, self._processes, plain.source)
        log, _ = self._replacing_another(work)
        found = level_in(log, settings, len(splits.classes))
        return {"seed": plain.seed, **found, "readings": list(map(vars, readings_in(log)))}

    def _replacing_another(self, work: Callable[..., Any]) -> Any:
        """``--overwrite`` replaces only what stands in the way."""
        try:
            return work(overwrite=False)
        except NeedsOverwriteError:
            if not self._overwrite:
                raise
        return work(overwrite=True)

    def _announce(self, plan: Mapping[Path, str], path: Path) -> None:
        due = [name for place, name in plan.items() if not (place / RESULT).exists()]
        seconds = sum(self._seconds.get(name, 0) for name in due)
        bound = "about" if self._seconds.keys() >= {*due} else "more than"
        left = f" ({bound} {tqdm.format_interval(seconds)} left in all)" if seconds >= 1 else ""
        number = len(plan.keys() & self._done) + 1
        print(f"\nTask {number} of {len(plan)}: {path}{left}", file=sys.stderr)

    def _train(self, planned: PlannedModel, path: Path, overwrite: bool) -> None:
        if has_separate_search(path.parent) and not overwrite:
            if StoredRun(path).is_finished():
                return
            raise NeedsOverwriteError(
                f"{path.parent} holds two runs that an earlier release left unfinished. Delete "
                "that folder to train them again."
            )
        _, settings, splits = planned.trained
        run_training(
            settings, splits, path, self._processes, overwrite=overwrite, plain=planned.plain
        )

    def _attack(
        self,
        victim: Callable[[], Victim],
        targets: Targets,
        attack: AttackSettings,
        examples: int,
        path: Path,
        overwrite: bool,
    ) -> None:
        # A strict grid's attacks were checked before any training.
        if not self._is_strict and (cause := why_no_figure(attack, self.resources, targets)):
            raise ValueError(cause)
        AttackRun(victim(), targets, attack, self.resources).run(examples, path, overwrite)

    def _attempt(self, path: Path, work: Callable[..., object]) -> bool:
        is_new, started = not (path / RESULT).exists(), time.monotonic()
        try:
            self._replacing_another(functools.partial(work, path))
        except FolderInUseError:
            print(f"Another process has {path}, so it is left to that one.", file=sys.stderr)
            self._left_to_others.append(path)
            return False
        except Exception as error:  # whatever it is, it must not cost the other models
            if self._is_strict:
                raise
            self.fail(path, error)
            return False
        failure_file(path).unlink(missing_ok=True)
        self._done.add(path)
        if is_new:
            self._seconds[path.name] = time.monotonic() - started
        self._after_each_task()
        return True

    def fail(self, path: Path, error: Exception) -> None:
        cause = str(error) if isinstance(error, (ValueError, OSError)) else repr(error)
        self.failures.append(f"{path}: {cause}")
        print(f"Failed: {self.failures[-1]}", file=sys.stderr)
        if not (path / RESULT).exists():  # a finished result stays, if only this command clashed
            path.parent.mkdir(parents=True, exist_ok=True)
            failure_file(path).write_text(cause, encoding="utf-8", errors="replace")
