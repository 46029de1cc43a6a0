"""Progress with the time left: a bar on a terminal, and occasional lines in a log file."""

import sys
import time
from typing import Any

from tqdm import tqdm

_SECONDS_BETWEEN_LINES = 60


class Progress:
    def __init__(self, steps: int, steps_done: int, is_shown: bool, unit: str = "step"):
        self._steps, self._first_step, self._step = steps, steps_done, steps_done
        self._is_shown, self._unit = is_shown, unit
        self._started = self._last_line = time.monotonic()
        self._bar = tqdm(
            total=steps,
            initial=steps_done,
            unit=unit,
            smoothing=0,  # the mean over the run, so that probes and validation count
            disable=not (is_shown and sys.stderr.isatty()),
        )

    def advance_to(self, step: int) -> None:
        is_first = self._step < self._first_step + 5 <= step
        self._bar.update(step - self._step)
        self._step = step
        is_due = time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES
        if self._bar.disable and (is_due or is_first):
            self.report({})

    def report(self, numbers: dict[str, Any]) -> None:
        self._last_line = time.monotonic()
        rate = (self._last_line - self._started) / max(self._step - self._first_step, 1)
        left = tqdm.format_interval(rate * (self._steps - self._step))
        shown = [f"{name} {value:.4g}" for name, value in numbers.items() if type(value) is float]
        self.say("  ".join([f"{self._unit} {self._step}/{self._steps}", *shown, f"{left} left"]))

    def say(self, message: str) -> None:
        if self._is_shown:
            self._bar.write(message, file=sys.stderr)

    def close(self) -> None:
        self._bar.close()
