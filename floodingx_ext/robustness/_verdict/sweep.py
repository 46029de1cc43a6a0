"""A sweep of flood levels. The best is picked on rows that then take no part in judging it."""

import dataclasses
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from floodingx_ext._flooding import range_in_words
from floodingx_ext.finetune._train import SEARCH, Settings
from floodingx_ext.robustness._attacks.folder import CHOOSING
from floodingx_ext.robustness._attacks.kinds import EXACT
from floodingx_ext.robustness._attacks.targets import Targets
from floodingx_ext.robustness._grid import PLAIN, DataPlan, Grid, PlannedModel
from floodingx_ext.robustness._judging.attacked import CLEAN, EVERY_EDIT, AttackedModel
from floodingx_ext.robustness._judging.judge import differences
from floodingx_ext.robustness._judging.metrics import formatted, paired_difference, percentage
from floodingx_ext.robustness._options import AUTO, TrainingPlan

_AUTO_LEVELS = 4


@dataclasses.dataclass(frozen=True)
class Sweep:
    """``levels`` holds the figures of each level, with plain training as level 0.

    ``searches`` holds the range and the readings of each seed's plain run.
    """

    best: float
    levels: list[dict[str, Any]]
    searches: list[dict[str, Any]]
    choosing_examples: int

    @property
    def ranges(self) -> list[tuple[float, float]]:
        return [(own["low"], own["high"]) for own in self.searches if own["low"] is not None]

    def __str__(self) -> str:
        sentences = [
            f"The level {self.best} did best on {self.choosing_examples:,} examples that were set "
            "aside to choose it."
        ]
        for own in self.searches:
            if own["low"] is None:
                sentences.append(f"Seed {own['seed']} has no range. {own['explanation']}")
            else:
                sentences.append(f"The range of seed {own['seed']} is {range_in_words(own)}.")
        voids = (f"Void: {own['warnings'][0]}" for own in self.levels if own["warnings"])
        return " ".join([*sentences, *voids])

    def table(self) -> list[list[str]]:
        rows = [["Flood level", "Exact, to choose", "Clean accuracy", "Exact accuracy", "Its gain"]]
        for own in self.levels:
            title = f"{own['level'] or 'none'}{' (void)' if own['warnings'] else ''}"
            figures = [formatted(own[CLEAN]), formatted(own[EVERY_EDIT])]
            if own["level"]:
                choosing = f"{statistics.fmean(own['choosing_by_seed']):.1f}"
                rows.append([title, choosing, *figures, formatted(own["gain"], is_gain=True)])
            else:
                rows.append([title, "", *figures, ""])
        return rows


def is_swept(planned: PlannedModel) -> bool:
    return planned.training is not None and planned.training.recipe.swept_level is not None


def levels_over(low: float, high: float) -> list[float]:
    """Return the middles of equal parts of the range, on a logarithmic scale.

    >>> levels_over(0.01, 0.16)
    [0.014, 0.028, 0.057, 0.11]
    """
    low = low or high / 100
    shares = [(part + 0.5) / _AUTO_LEVELS for part in range(_AUTO_LEVELS)]
    return sorted({float(f"{low * (high / low) ** share:.2g}") for share in shares})


def run_sweep(
    plan: DataPlan, models: Sequence[PlannedModel], choosing: Targets, grid: Grid, examples: int
) -> tuple[Sweep, list[PlannedModel]]:
    """Also return ``models`` with no level but the best, which alone meets the searches."""
    plain = [each for each in models if each.trained.recipe == PLAIN]
    probing = plan.settings(SEARCH).without_edits()
    if AUTO in plan.parsed.make(TrainingPlan).levels:
        added = _models_over_the_range(plan, plain, probing, grid)
        models = list({each.folder: each for each in (*models, *added)}.values())
    swept = sorted(filter(is_swept, models), key=lambda each: each.trained.recipe.order)
    others = [each for each in models if not is_swept(each)]
    exact = [settings for settings in plain[0].attacks if settings.attack in EXACT]
    judged = [dataclasses.replace(each, attacks=exact) for each in (*plain, *swept)]
    choosers = [
        dataclasses.replace(each, targets=choosing, attacks=exact, subfolder=CHOOSING)
        for each in swept
    ]
    grid.fill([*others, *judged[len(plain) :], *choosers], examples)
    grid.check_nothing_is_left()
    by_level, to_choose = _read_by_level(judged), _read_by_level(choosers)
    levels = [
        _figures(level, seeds, by_level[0], to_choose.get(level, []))
        for level, seeds in by_level.items()
    ]
    # A model that ignores the text cannot be fooled, so a void level wins only if all are void.
    best = max(levels[1:], key=lambda own: (not own["warnings"], sum(own["choosing_by_seed"])))
    sweep = Sweep(
        best=best["level"],
        levels=levels,
        searches=[grid.search(each, probing) for each in plain],
        choosing_examples=len(choosing.sample(exact, examples).rows),
    )
    chosen = [each for each in swept if each.trained.recipe.swept_level == sweep.best]
    return sweep, [*plain, *chosen, *(each for each in others if each.trained.recipe != PLAIN)]


def _models_over_the_range(
    plan: DataPlan, plain: Sequence[PlannedModel], probing: Settings, grid: Grid
) -> list[PlannedModel]:
    """The first seed that has a range sets the levels, so that later seeds add none."""
    for first in plain:
        grid.fill([dataclasses.replace(first, attacks=())], 0)
        grid.check_nothing_is_left()
        if (search := grid.search(first, probing))["low"] is not None:
            break
    else:
        raise ValueError(
            f"--levels auto found no range. {search['explanation']} Train with more --epochs or a "
            "higher --learning-rate in another --output, or name the levels."
        )
    return [
        each.retrained(plan.folder(recipe, each.seed), recipe, settings)
        for recipe, settings in plan.flooded_at(levels_over(search["low"], search["high"])).items()
        for each in plain
    ]


def _read_by_level(models: Iterable[PlannedModel]) -> Mapping[float, list[AttackedModel]]:
    by_level: dict[float, list[AttackedModel]] = {}
    for each in sorted(models, key=lambda each: (each.trained.recipe.order, each.seed)):
        by_level.setdefault(each.trained.recipe.swept_level or 0, []).append(each.read())
    return by_level


def _figures(
    level: float,
    seeds: Sequence[AttackedModel],
    plain: Sequence[AttackedModel],
    choosing: Sequence[AttackedModel],
) -> dict[str, Any]:
    def exact_by_seed(models: Sequence[AttackedModel]) -> list[float]:
        return [100 * statistics.fmean(model.right[EVERY_EDIT]) for model in models]

    figures: dict[str, Any] = {"level": level}
    for stage in (CLEAN, EVERY_EDIT):
        right = [is_right for model in seeds for is_right in model.right[stage]]
        figures[stage] = percentage(sum(right), len(right), len(seeds))
    return figures | {
        "gain": paired_difference(differences(list(zip(seeds, plain, strict=True)), EVERY_EDIT)),
        "exact_by_seed": exact_by_seed(seeds),
        "choosing_by_seed": exact_by_seed(choosing),
        "warnings": [flaw for model in seeds for flaw in model.flaws],
    }
