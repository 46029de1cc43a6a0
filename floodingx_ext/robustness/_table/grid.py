"""Trains and attacks the cells of a table. One that fails is recorded, and the rest go on."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from floodingx_ext._runs import RESULT, FolderInUseError, Team
from floodingx_ext.data import Splits
from floodingx_ext.finetune import SEARCH, Settings, train
from floodingx_ext.robustness._attacks import AttackSettings, ResourcePaths
from floodingx_ext.robustness._table.files import write_tables
from floodingx_ext.robustness._table.folder import (
    MODEL,
    SEARCH_RUN,
    claim,
    failure_file,
    run_folder,
)
from floodingx_ext.robustness._table.presets import TWO_RUNS
from floodingx_ext.robustness._targets import Targets
from floodingx_ext.robustness._victim import Victim


@dataclasses.dataclass(frozen=True)
class DataPlan:
    name: str
    load: Callable[[], tuple[Splits, Targets]]
    runs: Sequence[Settings]


@dataclasses.dataclass
class Grid:
    output: Path
    attacks: Sequence[AttackSettings]
    examples: int
    paths: ResourcePaths
    team: Team
    failures: list[str] = dataclasses.field(default_factory=list)

    def run(self, plans: Sequence[DataPlan]) -> None:
        """Read all the data first, so that a missing file shows before hours of training."""
        from floodingx_ext.robustness._textattack import Resources

        self._resources = Resources([a.attack for a in self.attacks], self.paths, self.team.device)
        claim(self.output)
        loaded = {}
        for plan in plans:
            try:
                loaded[plan.name] = plan.load()
            except (ValueError, OSError) as error:
                for settings in plan.runs:
                    self._fail(self._folder(plan.name, settings) / MODEL, error)
        runs = [(plan.name, run) for plan in plans if plan.name in loaded for run in plan.runs]
        for number, (name, settings) in enumerate(runs, 1):
            folder = self._folder(name, settings)
            print(f"\nModel {number} of {len(runs)}: {folder}", file=sys.stderr)
            self._train_and_attack(folder, settings, *loaded[name])
        write_tables(self.output)

    def _folder(self, data: str, settings: Settings) -> Path:
        method = TWO_RUNS if settings.method == SEARCH else settings.method
        return run_folder(self.output, data, method, settings.seed)

    def _train(self, settings: Settings, splits: Splits, path: Path) -> None:
        if settings.method == SEARCH:
            search = train(settings, splits, path.with_name(SEARCH_RUN), self.team)["search"]
            settings = dataclasses.replace(settings, method="flooding", level=search["level"] or 0)
        train(settings, splits, path, self.team)

    def _train_and_attack(
        self, folder: Path, settings: Settings, splits: Splits, targets: Targets
    ) -> None:
        from floodingx_ext.robustness._textattack import Campaign

        if not self._attempt(folder / MODEL, functools.partial(self._train, settings, splits)):
            return
        victim = functools.cache(lambda: Victim(str(folder / MODEL), self.team.device))

        def attack_into(path: Path, attack: AttackSettings) -> None:
            print(f"Attack: {attack.attack}", file=sys.stderr)
            Campaign(victim(), targets, attack, self._resources).run(self.examples, path)

        for attack in self.attacks:
            self._attempt(folder / attack.attack, functools.partial(attack_into, attack=attack))

    def _attempt(self, path: Path, work: Callable[[Path], object]) -> bool:
        try:
            work(path)
        except FolderInUseError:
            print(f"Another process has {path}, so it is left to that one.", file=sys.stderr)
            return False
        except Exception as error:  # whatever it is, it must not cost the other cells
            self._fail(path, error)
            return False
        failure_file(path).unlink(missing_ok=True)
        write_tables(self.output)
        return True

    def _fail(self, path: Path, error: Exception) -> None:
        cause = str(error) if isinstance(error, (ValueError, OSError)) else repr(error)
        self.failures.append(f"{path}: {cause}")
        print(f"Failed: {self.failures[-1]}", file=sys.stderr)
        if not (path / RESULT).exists():  # a finished cell stays, if only this command clashed
            path.parent.mkdir(parents=True, exist_ok=True)
            failure_file(path).write_text(cause, encoding="utf-8", errors="replace")
