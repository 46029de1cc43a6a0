"""What a finished run has to tell."""

import dataclasses
import html
import shlex
from pathlib import Path

from floodingx_ext._flooding import LevelResult
from floodingx_ext.data import IN_MEMORY, Examples
from floodingx_ext.finetune._train.run_folder import PLOT, PROBE_PLOT
from floodingx_ext.finetune._train.settings import SEARCH


@dataclasses.dataclass(frozen=True, repr=False)
class TrainResult:
    """A trained model in ``output``. It can stand wherever the path of that folder can.

    ``flood_level`` is the level that the run was flooded at, if any. ``search`` is what its
    readings of accordance gave, and ``next_command`` floods an unflooded run at that level, or
    else sweeps their range or trains for longer.
    """

    output: Path
    method: str
    accuracy: float
    validation_loss: float | None
    train_seconds: float
    flood_level: float | None
    reversed_steps: int
    search: LevelResult | None
    next_command: str | None
    validation: Examples

    def __fspath__(self) -> str:
        return str(self.output)

    def __repr__(self) -> str:
        lines = self._search_lines() if self.method == SEARCH else self._training_lines()
        if self.next_command:
            lines.append(f"Next, run:\n  {self.next_command}")
        else:
            attack = shlex.join(["floodingx", "attack", str(self.output)])
            if self.validation.source in IN_MEMORY:
                attack = "floodingx_ext.robustness.attack(result)"
            lines.append(f"Next, measure how easily it is fooled:\n  {attack}")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return f'<pre style="white-space: pre-wrap">{html.escape(repr(self))}</pre>'

    def _search_lines(self) -> list[str]:
        place = f"The curves are in {self.output / PLOT}, and the unflooded model in {self.output}."
        if (self.output / PROBE_PLOT).exists():
            place += f" {PROBE_PLOT} shows where the classes disagree at the last step."
        return [str(self.search), place]

    def _training_lines(self) -> list[str]:
        lines = []
        if self.search and self.flood_level is None:
            lines += ["This run was never flooded, so it equals plain training.", str(self.search)]
        elif self.search:
            lines.append(f"Flooded at {self.flood_level:.3g}. {self.search.explanation}")
        if self.flood_level is not None:
            lines.append(
                f"Flooding reversed {self.reversed_steps:,} steps."
                if self.reversed_steps
                else "The loss never fell below the level, so this run equals plain training."
            )
        loss = "not finite" if self.validation_loss is None else f"{self.validation_loss:.3f}"
        scores = f"Validation accuracy {self.accuracy:.1%}, loss {loss}."
        return [*lines, f"{scores} The model is in {self.output}."]
