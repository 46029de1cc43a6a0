"""Trains and attacks models, each in a folder of its own, for ``table`` and ``compare``."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from floodingx_ext._runs import RESULT, FolderInUseError, Processes
from floodingx_ext.finetune import FIRST_RUN, SEARCH, run_training
from floodingx_ext.robustness._attack_run import AttackRun, why_no_figure
from floodingx_ext.robustness._attacks import AttackSettings, ResourcePaths
from floodingx_ext.robustness._resources import Resources
from floodingx_ext.robustness._table.folder import MODEL, failure_file, has_separate_search
from floodingx_ext.robustness._table.tasks import PlannedModel, time_left
from floodingx_ext.robustness._targets import Targets
from floodingx_ext.robustness._victim import Victim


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
        self.left_to_others: list[Path] = []

    def fill(self, models: Sequence[PlannedModel], examples: int) -> None:
        for done, planned in enumerate(models):
            print(f"\nModel {done + 1} of {len(models)}: {planned.folder}", file=sys.stderr)
            announce = functools.partial(self._announce, models, done, examples)
            if planned.training:
                announce("Training", MODEL)
                if not self._attempt(
                    planned.folder / MODEL, functools.partial(self._train, planned)
                ):
                    continue
            victim = functools.cache(functools.partial(planned.victim, self._processes.device))
            for attack in planned.attacks:
                announce(f"Attack: {attack.attack}", attack.attack)
                work = functools.partial(self._attack, victim, planned.targets, attack, examples)
                self._attempt(planned.folder / attack.attack, work)

    def _announce(
        self, models: Sequence[PlannedModel], done: int, examples: int, title: str, task: str
    ) -> None:
        tasks = [each.task(name, examples) for each in models for name in each.task_names]
        first = sum(len(each.task_names) for each in models[:done]) + models[done].task_names.index(
            task
        )
        print(f"{title}{time_left(tasks, first, self._overwrite)}", file=sys.stderr)

    def _train(self, planned: PlannedModel, path: Path) -> None:
        assert planned.training is not None
        settings, splits = planned.training
        run = functools.partial(run_training, processes=self._processes, overwrite=self._overwrite)
        if has_separate_search(path.parent):
            search = dataclasses.replace(settings, method=SEARCH)
            level = run(search, splits, path.with_name(FIRST_RUN))["search"]["level"]
            settings = dataclasses.replace(settings, method="flooding", level=level or 0)
        run(settings, splits, path, shared=planned.shared)

    def _attack(
        self,
        victim: Callable[[], Victim],
        targets: Targets,
        attack: AttackSettings,
        examples: int,
        path: Path,
    ) -> None:
        # A strict grid's attacks were checked before any training.
        if not self._is_strict and (cause := why_no_figure(attack, self.resources, targets)):
            raise ValueError(cause)
        AttackRun(victim(), targets, attack, self.resources).run(examples, path, self._overwrite)

    def _attempt(self, path: Path, work: Callable[[Path], object]) -> bool:
        try:
            work(path)
        except FolderInUseError:
            print(f"Another process has {path}, so it is left to that one.", file=sys.stderr)
            self.left_to_others.append(path)
            return False
        except Exception as error:  # whatever it is, it must not cost the other models
            if self._is_strict:
                raise
            self.fail(path, error)
            return False
        failure_file(path).unlink(missing_ok=True)
        self._after_each_task()
        return True

    def fail(self, path: Path, error: Exception) -> None:
        cause = str(error) if isinstance(error, (ValueError, OSError)) else repr(error)
        self.failures.append(f"{path}: {cause}")
        print(f"Failed: {self.failures[-1]}", file=sys.stderr)
        if not (path / RESULT).exists():  # a finished result stays, if only this command clashed
            path.parent.mkdir(parents=True, exist_ok=True)
            failure_file(path).write_text(cause, encoding="utf-8", errors="replace")
