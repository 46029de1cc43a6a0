"""An attack's files. Each example is a line of its own, so a kill loses one example at most."""

import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from floodingx_ext._runs import RESULT, SETTINGS, OutputFolder
from floodingx_ext._utils import header
from floodingx_ext.finetune._train import StoredRun, reversed_steps
from floodingx_ext.robustness._attacks import report
from floodingx_ext.robustness._attacks.kinds import ATTACKS
from floodingx_ext.robustness._judging.attacked import AttackedModel, StoredAttack

RECORDS, SPREADSHEET, PAGE = "examples.jsonl", "examples.csv", "report.html"
CHOOSING = "choosing"  # the folder, beside a swept model, of the attacks that chose its level

_SETTINGS_OF_OLDER_ATTACKS = {
    "max_changed": None,
    "min_similarity": None,
    "shuffle": True,
    "edit_set": 1,
}


class AttackFolder(OutputFolder):
    def begin(self, description: dict[str, Any], overwrite: bool) -> list[dict[str, Any]]:
        """Refuse the folder of another attack. Return the examples that are already done."""
        self._description = {**header("AttackSettings", 1), **description}
        if (self.path / SETTINGS).exists():
            stored = self.description()  # even --overwrite replaces nothing but an attack
            if not overwrite and (records := self._own_records(stored)):
                return records
        for name in (RESULT, RECORDS, SPREADSHEET, PAGE):
            (self.path / name).unlink(missing_ok=True)
        self.write_json(SETTINGS, self._description)
        return []

    def _own_records(self, stored: dict[str, Any]) -> list[dict[str, Any]]:
        ours, version = self._description, stored["settings"]["edit_set"]
        mine, theirs = _marks(ours), _marks(stored)
        if not mine["weights"] and (not theirs["weights"] or stored["model"] == ours["model"]):
            return []  # only a hash of its weights could vouch that the model is the same
        other_rows = (
            [] if stored["sha256"]["rows"] == ours["sha256"]["rows"] else ["its rows differ"]
        )
        self.refuse_other_run(
            stored["settings"], ours["settings"] | {"edit_set": version}, other_rows
        )
        if version != ours["settings"]["edit_set"]:
            self._set_aside(version)
            return []
        if records := self._repaired_records():
            other = [name for name, own in mine.items() if theirs.get(name, own) != own]
            self.refuse_other_run({}, {}, [f"its model differs in its {name}" for name in other])
        return records

    def _set_aside(self, version: int) -> None:
        """Figures from other edits must neither be mixed with ours nor be lost."""
        (aside := self.path / f"edits-{version}").mkdir(exist_ok=True)
        # The settings go last, so that the next call finishes a move that was killed.
        for name in (RESULT, RECORDS, SPREADSHEET, PAGE, SETTINGS):
            if (self.path / name).exists():
                (self.path / name).rename(aside / name)
        print(
            f"The stored results are of version {version} of the edits. They are now in {aside}, "
            "and the attack starts anew.",
            file=sys.stderr,
        )

    def _repaired_records(self) -> list[dict[str, Any]]:
        with (self.path / RECORDS).open("a+b") as file:
            file.seek(0)
            file.truncate(file.read().rfind(b"\n") + 1)  # a kill may have cut the last line short
        return self.records()

    def description(self) -> dict[str, Any]:
        stored = self.read_json(SETTINGS, "AttackSettings", ["settings", "sha256"])
        return stored | {"settings": _SETTINGS_OF_OLDER_ATTACKS | stored["settings"]}

    def records(self) -> list[dict[str, Any]]:
        return self.read_json_lines(RECORDS)

    def result(self) -> dict[str, Any]:
        return self.read_json(RESULT, "AttackResult", ["examples"])

    def add(self, record: dict[str, Any]) -> None:
        with self.writing(), (self.path / RECORDS).open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")

    def finish(
        self, records: list[dict[str, Any]], result: dict[str, Any], unused: list[dict[str, Any]]
    ) -> None:
        """The ``unused`` records, those of an earlier sample, are kept after the others."""

        def write(staging: Path) -> None:
            lines = (json.dumps(record) + "\n" for record in (*records, *unused))
            (staging / RECORDS).write_bytes("".join(lines).encode())
            page = report.page(self._description, result, records)
            (staging / PAGE).write_bytes(page.encode(errors="replace"))
            (staging / SPREADSHEET).write_bytes(report.spreadsheet(records).encode())

        self.write_files(write)
        self.write_json(RESULT, {**header("AttackResult", 1), **result})


def _marks(description: dict[str, Any]) -> dict[str, Any]:
    own = {"weights": description["sha256"]["weights"], "length limit": description["max_length"]}
    return own | dict(description.get("traits", {}))


def read_model(
    title: str, folder: Path, run: StoredRun | None, names: Iterable[str] = ATTACKS
) -> AttackedModel:
    """Read each finished attack in ``folder``."""
    attacks = {}
    for name in names:
        if (folder / name / RESULT).exists():
            attack = AttackFolder(folder / name)
            summary = attack.result()
            stored, size = attack.records(), summary["examples"]
            attacks[name] = StoredAttack(
                records=stored[:size],
                description=attack.description(),
                warnings=summary["warnings"],
                notes=summary.get("notes", ()),
                extra_records=stored[size:][: summary.get("extra_examples", 0)],
            )
    if run is None:
        return AttackedModel(title, attacks)
    log = run.events()
    losses = (event.get("raw_loss") for event in log if event["event"] == "train")
    lowest = min(filter(None, losses), default=0)
    return AttackedModel(
        title, attacks, run.description(), run.result(), reversed_steps(log), lowest
    )
