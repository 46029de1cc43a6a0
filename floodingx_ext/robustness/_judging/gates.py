"""The options with which ``attack`` and ``compare`` serve as a check in continuous integration."""

import dataclasses
from collections.abc import Sequence

from floodingx_ext._options import PERCENTAGE, SWITCH, option
from floodingx_ext.robustness._judging.attacked import NOT_FLOODED
from floodingx_ext.robustness._judging.comparison import Comparison


@dataclasses.dataclass(frozen=True)
class Gates:
    min_accuracy: float | None = option(
        PERCENTAGE,
        help="Fail, with exit status 3, if accuracy under attack is below this percentage, or a "
        "warning voids it. The exact attacks decide, if any ran. In compare, it holds for each "
        "model after the first.",
    )
    fail_if_easier: bool = option(
        SWITCH,
        False,
        help="Fail, with exit status 3, if a model is clearly easier to attack than the first: by "
        "the exact attacks, in one class or in the worst case. A void verdict fails too.",
    )

    def failures_of_attack(self, accuracy: float, warnings: Sequence[str]) -> list[str]:
        if self.min_accuracy is None:
            return []
        voided = [f"The figures are void. {warning}" for warning in warnings[:1]]
        return voided + self._below("The model", accuracy)

    def failures_of_comparison(self, found: Comparison, accuracy: float) -> list[str]:
        if self.min_accuracy is None and not self.fail_if_easier:
            return []
        failures = []
        # A run that was not flooded says nothing of the method, but its model's figures hold.
        if any(not warning.endswith(NOT_FLOODED) for warning in found.warnings):
            failures.append(f"The verdict on {found.name} is void.")
        elif self.fail_if_easier and found.is_behind:
            where = "" if found.outcome == "easier" else found.where_behind
            failures.append(f"{found.name} is easier to attack than {found.baseline}{where}.")
        return failures + self._below(found.name, accuracy)

    def _below(self, name: str, accuracy: float) -> list[str]:
        if self.min_accuracy is None or round(accuracy, 9) >= self.min_accuracy:
            return []
        return [f"{name} keeps {accuracy:.1f}% under attack, below {self.min_accuracy:g}%."]


GATE_SECTIONS = {"for continuous integration": Gates}
