"""``attack``, which the command of that name calls."""

import dataclasses
import statistics
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from floodingx_ext._options import Signature
from floodingx_ext._runs import RunKeywords, RunOptions, as_a_guest, choose_device
from floodingx_ext._utils import header
from floodingx_ext.data import DataKeywords, DataSource
from floodingx_ext.robustness._attacks.folder import PAGE, read_model
from floodingx_ext.robustness._attacks.kinds import EXACT, ResourcePaths
from floodingx_ext.robustness._attacks.report import class_table, headline, summary
from floodingx_ext.robustness._attacks.resources import Resources
from floodingx_ext.robustness._attacks.run import AttackRun, attacks_for, with_figures
from floodingx_ext.robustness._attacks.targets import targets_for
from floodingx_ext.robustness._judging.attacked import EVERY_EDIT, STAGE_TITLES, WORST
from floodingx_ext.robustness._judging.classes import ClassFigures, class_figures, extra_rows_note
from floodingx_ext.robustness._judging.gates import GATE_SECTIONS, Gates
from floodingx_ext.robustness._options import (
    ATTACK_SECTIONS,
    AttackingKeywords,
    AttackPlan,
    LabelMap,
    Names,
    attack_settings,
    usable_attacks,
)
from floodingx_ext.robustness._pages import render, text_table
from floodingx_ext.robustness._victims.victim import Victim, check_model_source, output_indices


class AttackKeywords(AttackingKeywords, DataKeywords, RunKeywords, total=False):
    attack: Names
    seed: int | None
    label_map: LabelMap
    min_accuracy: float | None


ATTACK = Signature("attack", AttackKeywords, ATTACK_SECTIONS | GATE_SECTIONS)


@dataclasses.dataclass(frozen=True, repr=False)
class AttackResult(Mapping[str, dict[str, Any]]):
    """The figures of each attack by its name, as in ``result["char-edit"]["aua"]["value"]``.

    ``classes`` holds clean and exact accuracy by class. ``failures`` says why a gate has not
    ``passed``.
    """

    output: Path
    figures: dict[str, dict[str, Any]]
    accuracy: float  # in percent, under all exact attacks at once, or else all searches
    notes: Sequence[str]  # on the rows and the attacks that were left out
    classes: ClassFigures
    failures: Sequence[str]

    @property
    def passed(self) -> bool:
        return not self.failures

    def __getitem__(self, name: str) -> dict[str, Any]:
        return self.figures[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.figures)

    def __len__(self) -> int:
        return len(self.figures)

    def __repr__(self) -> str:
        parts = [
            "\n  ".join([*headline(name, found), f"Every text is in {self.output / name / PAGE}."])
            for name, found in self.items()
        ]
        if self.keys() >= EXACT.keys():
            parts.append(f"Exact accuracy, under every typo and synonym: {self.accuracy:.1f}%.")
        return "\n".join([*parts, "", text_table(self._class_table()), *self._remarks()])

    def _repr_html_(self) -> str:
        summaries = [summary(*item) for item in self.items()]
        classes, notes = self._class_table(), self._remarks()
        return render("attack.html", summaries=summaries, classes=classes, notes=notes)

    def _class_table(self) -> list[list[str]]:
        stage = EVERY_EDIT if self.keys() & EXACT.keys() else WORST
        return class_table(self.classes, stage, STAGE_TITLES[stage])

    def _remarks(self) -> list[str]:
        return [*self.notes, *(f"Check failed: {failure}" for failure in self.failures)]

    def as_json(self) -> dict[str, Any]:
        """Return what ``--json`` prints."""
        return header("Attacks", 1) | {
            "output": str(self.output),
            "attacks": self.figures,
            **{n: getattr(self, n) for n in ("accuracy", "classes", "notes", "passed", "failures")},
        }


def attack(
    model: Any, data: Any = None, *, tokenizer: Any = None, **options: Unpack[AttackKeywords]
) -> AttackResult:
    """Attack a classifier, or resume the attacks that are in ``output``.

    ``model`` is a name on the hub, a folder with a model or a LoRA adapter, a result of ``train``,
    a model in memory with its ``tokenizer``, a ``transformers.pipeline``, a scikit-learn pipeline,
    or a function from a list of texts to their scores or labels. ``data`` is a path, a DataFrame or
    a ``datasets.Dataset``, and by default the rows that training held out. Every other option of
    ``floodingx attack`` is a keyword of the same name::

        attack(model, frame, tokenizer=tokenizer, attack=["char-edit"], max_changed=0.2)
    """
    parsed = ATTACK.parse(options)
    plan, run = parsed.make(AttackPlan), parsed.make(RunOptions)
    are_given = "attack" in parsed.given
    names, notes = usable_attacks("attack", plan.attack, are_given)
    attacks, device = attack_settings(names, parsed), choose_device(run.device)
    check_model_source(model, tokenizer)
    targets = targets_for([model], DataSource.of(data, None, parsed), plan)
    print(targets.examples.summary(f"To attack, from {targets.examples.source}"), file=sys.stderr)
    notes = targets.notes + notes
    print(f"  Edits go to column {targets.column_name!r}.", file=sys.stderr)
    with as_a_guest(device):
        victim = Victim(model, device, tokenizer, targets)
        output_indices(targets.examples, victim, targets.label_map, targets.usual_order)
        attacks, on_scores = attacks_for(victim, attacks, are_given)
        resources = Resources(attacks, parsed.make(ResourcePaths), device)
        attacks, on_texts = with_figures(attacks, resources, targets)
        targets = targets.for_attacks(attacks)
        output = run.output or Path("runs", f"{Path(victim.name).resolve().name}-attacks")
        figures = {}
        for settings in attacks:
            attack_run = AttackRun(victim, targets, settings, resources)
            figures[settings.attack] = attack_run.run(
                plan.examples, output / settings.attack, run.overwrite
            )
    attacked = dataclasses.replace(read_model(victim.name, output, None, figures), fooling={})
    sample, stage = targets.sample(attacks, plan.examples), attacked.deciding_stage
    classes = class_figures([attacked], stage, targets.labels_of(sample))
    notes = extra_rows_note(classes, len(sample.rows)) + sample.notes + notes + on_scores + on_texts
    accuracy = 100 * statistics.fmean(attacked.right[stage])
    warnings = [warning for own in figures.values() for warning in own["warnings"]]
    failures = parsed.make(Gates).failures_of_attack(accuracy, warnings)
    return AttackResult(output, figures, accuracy, notes, classes, failures)
