"""Validation rows, samples, and the five named data sets."""

import dataclasses
import re
from collections import Counter

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from floodingx_ext.data import text_key
from floodingx_ext.data._examples import Examples
from floodingx_ext.data._splits import DataSource, hold_out, load_splits, sample


def sorted_by_label(sizes):
    labels = [f"c{index}" for index, size in enumerate(sizes) for _ in range(size)]
    texts = [(str(row),) for row in range(len(labels))]
    return Examples("rows", texts, labels, range(len(labels)), "row", ["text"], "label", [])


SIZES = st.lists(st.integers(2, 80), min_size=2, max_size=5)


@given(SIZES, st.floats(0.01, 0.99), st.integers(0, 9))
def test_the_split_is_a_stratified_partition(sizes, share, seed):
    examples = sorted_by_label(sizes)
    train, validation = hold_out(examples, share, seed)
    assert sorted(train.texts + validation.texts) == sorted(examples.texts)
    for label, size in examples.counts().items():
        assert 0 < validation.counts()[label] < size
        assert abs(validation.counts()[label] - share * size) <= 1


def test_the_split_follows_its_seed():
    examples = sorted_by_label([50, 50])
    first, again, other = (hold_out(examples, 0.2, seed)[1].texts for seed in (0, 0, 1))
    assert first == again != other


def test_a_sample_keeps_proportions_and_rare_classes():
    assert sample(sorted_by_label([600, 300]), 90, 0, "").counts() == {"c0": 60, "c1": 30}
    assert sample(sorted_by_label([900, 1]), 5, 0, "").counts() == {"c0": 4, "c1": 1}


def examples_of(rows):
    texts = [tuple(row[:-1]) for row in rows]
    labels = [row[-1] for row in rows]
    return Examples("rows", texts, labels, range(len(rows)), "row", ["text"], "label", [])


def keys_of(examples):
    return list(map(text_key, examples.texts))


@pytest.mark.parametrize(
    ("one", "other", "are_equal"),
    [
        (["A Fine  film"], ["a\tfine\r\nfilm "], True),
        (["caf\u00e9\u00a0noir"], ["CAFE\u0301 noir"], True),
        (["gro\u00dfe \ufb01lm"], ["GROSSE \uff26ILM"], True),
        (["\ufefffine\u200b"], ["fine"], True),
        (["\u2121"], ["tel"], True),
        (["Who?", "He."], ["who?", " HE."], True),
        (["a b", "c"], ["a", "b c"], False),
        (["a", "b"], ["b", "a"], False),
        (["a\nb"], ["a", "b"], False),
        (["no table"], ["notable"], False),
        (["sch\u00f6n"], ["schon"], False),
    ],
)
def test_which_texts_are_equal(one, other, are_equal):
    assert (text_key(tuple(one)) == text_key(tuple(other))) == are_equal


def test_the_key_that_runs_store_stays_the_same():
    assert text_key(("A fine film", "Indeed")).hex() == "eec7639009f3057f"


@pytest.mark.parametrize("version", [1, 2])
def test_a_file_without_repeats_splits_as_in_earlier_releases(version):
    splits = load_splits(DataSource(file=sorted_by_label([30, 20]), split_version=version))
    assert splits.validation.positions == [1, 14, 28, 36, 43]


WORDS = st.sampled_from([*"abcdefgh", *"ABC", " a", "d "])


@given(
    st.lists(st.tuples(WORDS, st.sampled_from("qQr"), st.sampled_from("xyz"))), st.integers(0, 9)
)
def test_equal_rows_fall_on_one_side_whatever_their_labels(rows, seed):
    examples = examples_of(rows)
    train, validation = hold_out(examples, 0.4, seed)
    held = keys_of(validation)
    assert len(set(held)) == len(held)
    assert keys_of(train) == [key for key in keys_of(examples) if key not in held]
    assert set(train.labels) == set(examples.labels)


def test_a_tripled_file_holds_out_the_texts_that_a_single_copy_does():
    rows = [(f"text {n}", "xy"[n % 2]) for n in range(100)]
    tripled = [(spell(t), label) for t, label in rows for spell in (str, str.upper, str.title)]
    once, thrice = (load_splits(DataSource(file=examples_of(r))) for r in (rows, tripled))
    assert thrice.validation.texts == once.validation.texts
    assert len(thrice.train) == 3 * len(once.train)
    assert thrice.validation.notes == ["Left out 20 repeat(s) of these rows."]


def test_a_validation_file_counts_new_texts_once_under_their_commonest_label():
    train = examples_of([("a", "x"), ("b", "y")])
    rows = [("A", "x"), ("b", "x"), ("c", "x"), ("C", "y"), ("c ", "y"), ("d", "x"), ("e", "x")]
    source = DataSource(file=train, validation_file=examples_of(rows))
    found = load_splits(source, inherited={text_key(("e",))}).validation
    assert (found.texts, found.labels) == ([("C",), ("d",)], ["y", "x"])
    sampled = load_splits(dataclasses.replace(source, validation_rows=3)).validation
    assert sampled.texts == [("C",), ("d",), ("e",)]


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)
    return folder


SST = "sentence\tlabel\nso dull \t0\nso fine \t1\n"
MRPC = '\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String\n0\t1\t2\t"a\tb\n1\t3\t4\tc"\td\n'
QNLI = "index\tquestion\tsentence\tlabel\n0\tWho?\tHe.\tnot_entailment\n1\tWhy?\tSo.\tentailment\n"
NEWS = "".join(f'"{n % 4 + 1}","Title {n}","Story {n}"\n' for n in range(8))
REVIEWS = {f"aclImdb/train/{c}/{n}_1.txt": f"{c} {n}" for c in ("neg", "pos") for n in (0, 1)}


@pytest.mark.parametrize(
    ("name", "files", "expected"),
    [
        (
            "sst2",
            {"train.tsv": SST, "dev.tsv": SST.replace("so", "too"), "test.tsv": "x"},
            (("so fine",), "positive"),
        ),
        (
            "mrpc",
            {
                "mrpc/train.tsv": MRPC,
                "mrpc/dev.tsv": MRPC.replace("\tb", "\te").replace("\td", "\tf"),
            },
            (('c"', "d"), "equivalent"),
        ),
        (
            "qnli",
            {"train.tsv": QNLI, "dev.tsv": QNLI.replace("?", "!")},
            (("Why?", "So."), "entailment"),
        ),
        ("ag_news", {"train.csv": NEWS, "test.csv": "x"}, (("Title 1 Story 1",), "Sports")),
        ("imdb", REVIEWS, (("pos 1",), "positive")),
    ],
)
def test_the_standard_files(tmp_path, name, files, expected):
    folder = write(tmp_path, files) / ("aclImdb" if name == "imdb" else "")
    splits = load_splits(DataSource(name, folder))
    parts = (splits.train, splits.validation)
    assert expected in [row for part in parts for row in zip(part.texts, part.labels, strict=True)]
    assert set(splits.classes) == set(splits.train.labels) == set(splits.validation.labels)


def hub_copy(folder, repository, configuration, splits):
    """`datasets` takes a folder of the repository's name in place of the hub."""
    root = folder / repository
    root.mkdir(parents=True)
    listing = "".join(f"  - split: {split}\n    path: {split}.parquet\n" for split in splits)
    card = f"---\nconfigs:\n- config_name: {configuration}\n  data_files:\n{listing}---\n"
    (root / "README.md").write_text(card)
    for split, columns in splits.items():
        pyarrow.parquet.write_table(pyarrow.table(columns), root / f"{split}.parquet")


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    import datasets

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    return datasets


def test_glue_through_datasets(tmp_path, datasets):
    columns = {"question": ["a", "b"], "sentence": ["c", "d"], "label": [1, 0], "idx": [0, 1]}
    train = columns | {"question": ["e", "f"]}
    hub_copy(tmp_path, "nyu-mll/glue", "qnli", {"train": train, "validation": columns})
    splits = load_splits(DataSource("qnli"))
    assert splits.validation.texts == [("a", "c"), ("b", "d")]
    assert splits.train.labels == ["not_entailment", "entailment"]


def test_ag_news_through_datasets_counts_from_zero_and_leaves_its_test_split(tmp_path, datasets):
    train = {"text": list("abcdefgh"), "label": [0, 0, 1, 1, 2, 2, 3, 3]}
    splits = {"train": train, "test": {"text": ["test"], "label": [0]}}
    hub_copy(tmp_path, "fancyzhx/ag_news", "default", splits)
    splits = load_splits(DataSource("ag_news"))
    assert splits.validation.labels == ["World", "Sports", "Business", "Sci/Tech"]
    assert Counter(splits.train.texts + splits.validation.texts) == Counter(zip("abcdefgh"))


def test_an_unreachable_hub_points_to_the_folder_flag(datasets, monkeypatch):
    def refuse(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr(datasets, "load_dataset", refuse)
    with pytest.raises(ValueError, match=r"no route\nPass --data-dir"):
        load_splits(DataSource("sst2"))


@pytest.mark.parametrize(
    ("files", "flags", "message"),
    [
        ({"a": "text,label\na,1\nb,1\n"}, "--file a", "single class.*line 2 to 3"),
        ({"a": SST, "b": SST + "so so\t2\n"}, "--file a --validation-file b", "b, line 4.*'2'"),
        ({"a": SST, "b": MRPC}, "--file a --validation-file b", "text columns"),
        ({"a": SST}, "--file a --validation-file a --validation-share .2", "has no effect"),
        ({"a": SST}, "--file a", "one row per class"),
        ({"a": SST + "SO DULL\t0\nso  fine\t1\n"}, "--file a", "not counting repeats"),
        ({"a": SST}, "--file a --validation-file a", "also trained on. Pass --validation-file"),
        ({"dev.tsv": QNLI}, "--dataset qnli --data-dir .", "no training file.*dev.tsv.*--file"),
        ({"a_train.tsv": SST, "b_train.tsv": SST}, "--dataset sst2 --data-dir .", "several train"),
        ({"a": SST + "so so\t2\n"}, "--dataset sst2 --file a", "line 4.*those of sst2"),
        ({"a": SST}, "--dataset mrpc --file a", "1 text column.*mrpc has 2"),
        ({"a": "text,label\na,1\nb,2\n"}, "--dataset ag_news --file a", "from 0 or from 1"),
        ({}, "--file nowhere.csv", "does not exist"),
        ({}, "--data-dir .", "needs --dataset"),
        ({}, "", "Pass --file"),
    ],
)
def test_bad_data_is_refused_before_a_model_loads(
    floodingx, tmp_path, monkeypatch, files, flags, message
):
    monkeypatch.chdir(write(tmp_path, files))
    assert re.search(message, floodingx("train", "--model=./none", *flags.split(), fails=True))
    assert not (tmp_path / "runs").exists()


def split_of(texts, tmp_path):
    lines = (f"{text}\t{row % 2}\n" for row, text in enumerate(texts))
    (file := tmp_path / "rows.tsv").write_text("text\tlabel\n" + "".join(lines))
    splits = load_splits(DataSource(file=file))
    return ([text.lower() for (text,) in own.texts] for own in (splits.train, splits.validation))


SENTENCES = [[f"{word}{row}" for word in "abcdefghij"] for row in range(60)]


@pytest.mark.parametrize(
    "pieces",
    [
        lambda words: [words[:2], words[3:], words[4:5]],  # as in SST-2
        lambda words: [words[:7]] * (words[0] < "a3"),  # some texts are cut short
        lambda words: [["re:", *words]],  # a reply that quotes
        lambda words: [[word.upper() for word in words[1:]]],
    ],
)
def test_no_held_out_row_shares_a_text_with_a_training_row(tmp_path, pieces):
    rows = [" ".join(own) for words in SENTENCES for own in (words, *pieces(words))]
    train, held = split_of(rows, tmp_path)
    assert (len(held), len(train) > 0.85 * len(rows)) == (6, True)
    assert not set(" ".join(train).split()) & set(" ".join(held).split()) - {"re:"}


def test_a_few_words_that_recur_are_rows_of_their_own(tmp_path):
    rows = [" ".join(words) for words in SENTENCES] + [words[0] for words in SENTENCES[:20]]
    train, held = split_of(rows, tmp_path)
    assert (len(train), len(held)) == (72, 8)
