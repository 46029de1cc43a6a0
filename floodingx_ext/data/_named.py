"""The paper's five data sets, from the Hugging Face hub or a folder of their standard files."""

import dataclasses
import re
from pathlib import Path
from typing import Literal

from floodingx_ext.data._bytes import COMPRESSIONS
from floodingx_ext.data._examples import Examples, label_key
from floodingx_ext.data._files import JSON_SUFFIXES, PARQUET_SUFFIXES, read_class_folders
from floodingx_ext.data._memory import dataset_table
from floodingx_ext.data._reading import examples_of, read_examples
from floodingx_ext.data._table import ReadOptions, shown

Split = Literal["train", "validation", "test"]


@dataclasses.dataclass(frozen=True)
class NamedSet:
    title: str
    hub: tuple[str, ...]
    classes: tuple[str, ...]  # in the order of the hub's label numbers
    texts: int
    has_validation: bool  # otherwise it is held out from training, and the test split stays unseen


DATASETS = {
    "sst2": NamedSet("SST-2", ("nyu-mll/glue", "sst2"), ("negative", "positive"), 1, True),
    "qnli": NamedSet("QNLI", ("nyu-mll/glue", "qnli"), ("entailment", "not_entailment"), 2, True),
    "mrpc": NamedSet("MRPC", ("nyu-mll/glue", "mrpc"), ("not_equivalent", "equivalent"), 2, True),
    "ag_news": NamedSet(
        "AG News", ("fancyzhx/ag_news",), ("World", "Sports", "Business", "Sci/Tech"), 1, False
    ),
    "imdb": NamedSet("IMDB", ("stanfordnlp/imdb",), ("negative", "positive"), 1, False),
}
_FILE_WORDS = {
    "train": {"train"},
    "validation": {"dev", "validation", "valid", "val"},
    "test": {"test"},
}
_SUFFIXES = (".tsv", ".csv", ".txt", *JSON_SUFFIXES, *PARQUET_SUFFIXES, *COMPRESSIONS)


def from_hub(name: str, split: Split, options: ReadOptions) -> Examples | None:
    import datasets

    named = DATASETS[name]
    if split == "validation" and not named.has_validation:
        return None
    try:
        dataset = datasets.load_dataset(*named.hub, split=split)
    except Exception as error:  # the hub's clients share no base class
        raise ValueError(
            f"--dataset {name} could not be loaded from {named.hub[0]} on the Hugging Face hub: "
            f"{error}\nPass --data-dir with a folder of its files instead."
        ) from error
    table = dataset_table(dataset, f"{'/'.join(named.hub)} ({split})")
    return conform(examples_of(table, options), name)


def from_folder(name: str, folder: Path, split: Split, options: ReadOptions) -> Examples | None:
    if not folder.is_dir():
        raise ValueError(f"--data-dir {folder} is not a folder.")
    if (folder / name).is_dir():  # a folder that holds several data sets
        folder = folder / name
    if name == "imdb" and (folder / split / "pos").is_dir():
        table = read_class_folders(folder / split, options, ("neg", "pos"))
        return conform(examples_of(table, options), name)
    files = [path for path in sorted(folder.iterdir()) if path.suffix.lower() in _SUFFIXES]
    files = [p for p in files if p.suffix.lower() not in COMPRESSIONS] or files  # often a download
    words = _FILE_WORDS[split]
    found = [path for path in files if path.stem.lower() in words] or [
        path for path in files if words & set(re.split("[^a-z]", path.stem.lower()))
    ]
    if len(found) > 1:
        raise ValueError(
            f"{folder} has several {split} files: {', '.join(path.name for path in found)}. "
            f"Choose one with {'--validation-file' if split == 'validation' else '--file'}."
        )
    if not found and split == "train":
        raise ValueError(
            f"{folder} has no training file: none of "
            f"{', '.join(path.name for path in files[:10]) or 'its files'} has 'train' in its "
            "name. To train on another file, pass it as --file in place of --data-dir."
        )
    return conform(read_examples(found[0], options), name) if found else None


def conform(examples: Examples, name: str) -> Examples:
    """Give a copy of a named data set the usual class names and number of texts."""
    named = DATASETS[name]
    if name == "ag_news" and len(examples.text_columns) == 2:  # title and description
        examples = dataclasses.replace(examples, texts=[(" ".join(t),) for t in examples.texts])
    if len(examples.texts[0]) != named.texts:
        raise ValueError(
            f"{examples.source} has {len(examples.texts[0])} text column(s), "
            f"but {name} has {named.texts}."
        )
    if examples.numbers:  # a copy with names of its own is matched by number
        numbered = list(map(examples.as_stored, examples.labels))
        if not set(map(label_key, examples.numbers)) <= set(map(label_key, named.classes)):
            examples = dataclasses.replace(examples, labels=numbered)
        examples = dataclasses.replace(examples, numbers={})
    first = 0
    if name == "ag_news" and "0" not in examples.labels:  # its CSV files count from 1
        if "4" not in examples.labels and examples.labels[0].isdecimal():
            raise ValueError(
                f"{examples.source} has neither label 0 nor label 4, so it is unclear whether "
                "its labels count from 0 or from 1."
            )
        first = 1
    known = {str(number): label for number, label in enumerate(named.classes, first)}
    known |= {label_key(label): label for label in named.classes}
    known |= {label[:3]: label for label in named.classes if label in ("negative", "positive")}
    for row, label in enumerate(examples.labels):
        if label_key(label) not in known:
            raise ValueError(
                f"{examples.where(row)} has the label {shown(label)}, but those of {name} are "
                f"{', '.join(named.classes)}, or their numbers from {first}."
            )
    return dataclasses.replace(
        examples, labels=[known[label_key(label)] for label in examples.labels]
    )
