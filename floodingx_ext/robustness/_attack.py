"""``attack``, which the command of that name calls."""

import dataclasses
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from floodingx_ext._runs import choose_device, cpu_as_default_device
from floodingx_ext.finetune import checked, fields_in
from floodingx_ext.robustness._as_text import html_block
from floodingx_ext.robustness._attack_folder import PAGE
from floodingx_ext.robustness._attacks import ResourcePaths
from floodingx_ext.robustness._loading import check_model_source
from floodingx_ext.robustness._options import (
    ATTACK_CHOICES,
    ATTACK_OPTIONS,
    DEFAULT_ATTACKS,
    DEFAULT_EXAMPLES,
    attack_settings,
    require_textattack,
)
from floodingx_ext.robustness._report import headline, summary_html
from floodingx_ext.robustness._targets import targets_for
from floodingx_ext.robustness._victim import Victim, output_indices

_OPTIONS = ("attack", "seed", *ATTACK_OPTIONS)


@dataclasses.dataclass(frozen=True, repr=False)
class AttackResult(Mapping[str, dict[str, Any]]):
    """The figures of each attack by its name, as in ``result["char-edit"]["aua"]["value"]``."""

    output: Path
    figures: dict[str, dict[str, Any]]

    def __getitem__(self, name: str) -> dict[str, Any]:
        return self.figures[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.figures)

    def __len__(self) -> int:
        return len(self.figures)

    def __repr__(self) -> str:
        return "\n".join(
            "\n  ".join([*headline(name, found), f"Every text is in {self.output / name / PAGE}."])
            for name, found in self.items()
        )

    def _repr_html_(self) -> str:
        return html_block(summary_html(name, found) for name, found in self.items())


@cpu_as_default_device()
def attack(model: Any, data: Any = None, *, tokenizer: Any = None, **options: Any) -> AttackResult:
    """Attack a classifier, or resume the attacks that are in ``output``.

    ``model`` is a name on the hub, a folder with a model or a LoRA adapter, a result of ``train``,
    or a model in memory with its ``tokenizer``. ``data`` is a path, a DataFrame or a
    ``datasets.Dataset``, and by default the rows that training held out. Every other flag of
    ``floodingx attack`` is a keyword of the same name::

        attack(model, frame, tokenizer=tokenizer, attack=["char-edit"], max_changed=0.2)
    """
    require_textattack("attack")
    given = checked("attack", options, _OPTIONS, ATTACK_CHOICES)
    device = choose_device(given.get("device"))
    check_model_source(model, tokenizer)
    targets = targets_for(model, data, given)
    print(targets.examples.summary(f"To attack, from {targets.examples.source}"), file=sys.stderr)
    print(f"  Edits go to column {targets.column_name!r}.", file=sys.stderr)
    victim = Victim(model, device, tokenizer)
    output_indices(targets.examples, victim, targets.label_map, targets.usual_order)

    from floodingx_ext.robustness._textattack import Campaign, Resources

    attacks = attack_settings(given.get("attack") or DEFAULT_ATTACKS, given)
    resources = Resources(attacks, ResourcePaths(**fields_in(given, ResourcePaths)), device)
    output = given.get("output") or Path("runs", f"{Path(victim.name).resolve().name}-attacks")
    count, overwrite = given.get("examples", DEFAULT_EXAMPLES), given.get("overwrite", False)
    figures = {}
    for settings in attacks:
        campaign = Campaign(victim, targets, settings, resources)
        figures[settings.attack] = campaign.run(count, output / settings.attack, overwrite)
    return AttackResult(output, figures)
