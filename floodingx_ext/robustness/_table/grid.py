"""Trains and attacks models, each in a folder of its own, for ``table`` and ``compare``."""

import dataclasses
import functools
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from floodingx_ext._runs import RESULT, FolderInUseError, Processes
from floodingx_ext.data import Splits
from floodingx_ext.finetune import FIRST_RUN, SEARCH, Settings, run_training
from floodingx_ext.robustness._attacks import AttackSettings, ResourcePaths
from floodingx_ext.robustness._table.folder import MODEL, failure_file, has_separate_search
from floodingx_ext.robustness._targets import Targets
from floodingx_ext.robustness._victim import Victim


@dataclasses.dataclass(frozen=True)
class PlannedModel:
    """One model, which is either trained by ``training`` or given as ``model``."""

    folder: Path
    targets: Targets
    attacks: Sequence[AttackSettings]
    training: tuple[Settings, Splits] | None = None
    model: Any = None
    tokenizer: Any = None

    @property
    def source(self) -> Any:
        return self.folder / MODEL if self.training else self.model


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
        from floodingx_ext.robustness._textattack import Resources

        self._resources = Resources(attacks, paths, processes.device)
        self._processes, self._after_each_task = processes, after_each_task
        self._is_strict, self._overwrite = is_strict, overwrite
        self.failures: list[str] = []
        self.left_to_others: list[Path] = []

    def fill(self, models: Sequence[PlannedModel], examples: int) -> None:
        seconds: list[float] = []
        for done, planned in enumerate(models):
            left = sum(seconds) / len(seconds) * (len(models) - done) if seconds else None
            estimate = f" (about {tqdm.format_interval(left)} left in all)" if left else ""
            print(
                f"\nModel {done + 1} of {len(models)}{estimate}: {planned.folder}", file=sys.stderr
            )
            was_begun, started = planned.folder.exists() and not self._overwrite, time.monotonic()
            self._train_and_attack(planned, examples)
            if not was_begun:  # a resumed model tells nothing of how long the next will take
                seconds.append(time.monotonic() - started)

    def _train(self, settings: Settings, splits: Splits, path: Path) -> None:
        run = functools.partial(run_training, processes=self._processes, overwrite=self._overwrite)
        if has_separate_search(path.parent):
            search = dataclasses.replace(settings, method=SEARCH)
            level = run(search, splits, path.with_name(FIRST_RUN))["search"]["level"]
            settings = dataclasses.replace(settings, method="flooding", level=level or 0)
        run(settings, splits, path)

    def _train_and_attack(self, planned: PlannedModel, examples: int) -> None:
        from floodingx_ext.robustness._textattack import AttackRun

        if planned.training and not self._attempt(
            planned.folder / MODEL, functools.partial(self._train, *planned.training)
        ):
            return
        victim = functools.cache(
            lambda: Victim(planned.source, self._processes.device, planned.tokenizer)
        )

        def attack_into(path: Path, attack: AttackSettings) -> None:
            print(f"Attack: {attack.attack}", file=sys.stderr)
            attack_run = AttackRun(victim(), planned.targets, attack, self._resources)
            attack_run.run(examples, path, self._overwrite)

        for attack in planned.attacks:
            self._attempt(
                planned.folder / attack.attack, functools.partial(attack_into, attack=attack)
            )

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
