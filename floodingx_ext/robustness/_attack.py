"""Several attacks on one model."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from floodingx_ext.robustness._attack_folder import PAGE
from floodingx_ext.robustness._attacks import AttackSettings, ResourcePaths
from floodingx_ext.robustness._report import headline
from floodingx_ext.robustness._targets import Targets
from floodingx_ext.robustness._victim import Victim, output_indices


def run_attacks(
    model: str,
    targets: Targets,
    attacks: Sequence[AttackSettings],
    paths: ResourcePaths,
    device: torch.device,
    *,
    examples: int,
    output: Path,
    overwrite: bool,
) -> Iterator[str]:
    """Yield each attack's summary when it ends."""
    victim = Victim(model, device)
    output_indices(targets.examples, victim, targets.label_map, targets.usual_order)

    from floodingx_ext.robustness._textattack import Campaign, Resources

    resources = Resources([settings.attack for settings in attacks], paths, device)
    for settings in attacks:
        folder = output / settings.attack
        result = Campaign(victim, targets, settings, resources).run(examples, folder, overwrite)
        yield "\n  ".join(
            [*headline(settings.attack, result), f"Every text is in {folder / PAGE}."]
        )
