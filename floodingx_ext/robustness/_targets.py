"""The rows to attack, and which text of a pair."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

from floodingx_ext._runs import SETTINGS, OutputFolder
from floodingx_ext.data import DATASETS, DataSource, Examples, column_key, load_splits, shown


@dataclasses.dataclass(frozen=True)
class Targets:
    examples: Examples
    column: int
    label_map: Mapping[str, str]
    usual_order: Sequence[str]  # of a named data set's classes, for a model that has no names

    @property
    def column_name(self) -> str:
        is_joined = len(self.examples.text_columns) > len(self.examples.texts[0])
        columns = self.examples.text_columns
        return " + ".join(columns) if is_joined else columns[self.column]


def make_targets(
    examples: Examples,
    dataset: str | None = None,
    column: str | None = None,
    label_map: Mapping[str, str] | None = None,
) -> Targets:
    """The default column is the last: the hypothesis, or the answer to a question."""
    columns = examples.text_columns[: len(examples.texts[0])]
    choices = {str(index + 1): index for index in range(len(columns))}
    choices |= {
        column_key(name): index for index, name in enumerate(columns) if not name.isdecimal()
    }
    if column is not None and column_key(column) not in choices:
        raise ValueError(
            f"--column is {shown(column)}, but the texts are in "
            f"{' and '.join(map(shown, columns))}."
        )
    index = len(columns) - 1 if column is None else choices[column_key(column)]
    return Targets(examples, index, label_map or {}, DATASETS[dataset].classes if dataset else ())


def validation_rows_of_run(run: Path) -> Examples:
    """Read again the rows that a run of ``train`` held out."""
    if not run.exists():
        raise ValueError(
            f"There is no folder {run}. For a model on the hub, pass --file or --dataset."
        )
    if not (run / SETTINGS).is_file():
        raise ValueError(
            f"{run} is not a folder from floodingx train, so pass --file or --dataset."
        )
    stored = OutputFolder(run).read_json(SETTINGS, "RunSettings", ["source", "data"])
    advice = "Pass --file with rows that the model was not trained on."
    try:
        examples = load_splits(DataSource.from_json(stored["source"])).validation
    except ValueError as error:
        raise ValueError(f"The validation rows of {run} cannot be read: {error} {advice}") from None
    if examples.fingerprint() != stored["data"]["validation"]["sha256"]:
        raise ValueError(f"{examples.source} has changed since {run} was trained. {advice}")
    return examples
