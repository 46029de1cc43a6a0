"""Formats beyond a plain table, and rows that are not examples."""

import bz2
import gzip
import io
import json
import lzma
import pathlib
import pickle
import tarfile
import tracemalloc
import zipfile

import datasets
import openpyxl
import pyarrow.parquet
import pytest

from floodingx_ext.data import DataSource, ReadOptions, load_splits, read_examples
from floodingx_ext.data import _table as table
from tests.data.test_files import read, rows_of  # noqa: F401

# ruff: noqa: F811
ROWS = [("a fine film", "pos"), ("dull; too long", "neg")]
RECORDS = [{"text": text, "label": label} for text, label in ROWS]
CSV = b"text,label\na fine film,pos\ndull; too long,neg\n"


def workbook(**sheets):
    book, content = openpyxl.Workbook(), io.BytesIO()  # its first sheet stays empty
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(content)
    return content.getvalue()


def zipped():
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("a.csv", CSV)
    return content.getvalue()


UNTIDY = [["Reviews"], [], [None, "Text", "LABEL"], [None, *ROWS[0]], [], [None, *ROWS[1]]]


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.csv.gz", gzip.compress(CSV), {}),
        ("a.JSON.bz2", bz2.compress(json.dumps(RECORDS).encode()), {}),
        ("a.xlsx", workbook(reviews=[("text", "label"), *ROWS]), {}),
        ("a.xlsx", workbook(reviews=UNTIDY), {}),
        ("a.xlsx", workbook(notes=[["x"]], Reviews=ROWS), {"part": "reviews", "header": False}),
        ("a.json", json.dumps(RECORDS, indent=2), {}),
        ("a.json", json.dumps({"version": 1, "data": RECORDS}, indent=2), {}),
        ("a.json", json.dumps({"train": [{}], "test": RECORDS}), {"part": "test"}),
        ("a.jsonl", "\n".join(json.dumps({"text": t, "label": [c]}) for t, c in ROWS), {}),
        ("a.json", json.dumps({"train": ROWS}), {}),
        ("a.json", json.dumps({"train": RECORDS[:1], "test": ROWS}), {"part": "test"}),
        ("a.json", json.dumps({"sizes": [[1, 2]], "data": RECORDS}), {}),
        ("a.json", json.dumps([("Text", "Label"), *ROWS], indent=1), {}),
        ("a.json", json.dumps([("x", "y"), *ROWS]), {"header": True, "text": ("x",)}),
        ("a.json", json.dumps({"columns": ["text", "y"], "index": [0, 1], "data": ROWS}), {}),
        ("a.jsonl", "\n".join(json.dumps(row[::-1]) for row in ROWS), {}),
        ("a.train", "__label__pos a fine film\n\n__label__neg dull; too long\n", {}),
        ("a.train", "__label__pos a fine film\n__label__neg\xa0dull; too long\n", {}),
        ("a.xlsx", workbook(before=[["Read me"]], data=UNTIDY, after=[["Thanks"], ["again"]]), {}),
        (
            "a.csv",
            "pos;'a fine film'\nneg;'dull; too long'",
            {"quoting": "single", "header": False},
        ),
        ("a.csv", CSV.decode().encode("utf-16"), {"encoding": "utf-16"}),
        ("a.csv", CSV + b" ,pos\nok,\nso,unlabeled\n", {"drop_blank": True}),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 12 else "",
)
def test_every_format_gives_the_same_rows(read, name, content, options):
    examples = read(content, name, **options)
    assert rows_of(examples) == ROWS
    assert examples.positions[0] < examples.positions[1]


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("pos a fine film\nneg dull; too long\n", {}),
        ("\npos  a fine film \r\n\nneg\tdull; too long", {}),
        ("label text\npos a fine film\nneg dull; too long\n", {}),
        ("text label\na fine film pos\ndull; too long neg\n", {}),
        ("a fine film pos\ndull; too long neg\n", {"label": "2"}),
        ('"id" "text" "label"\n1 "a fine film" "pos"\n2 "dull; too long" "neg"\n', {}),
        ('pos "a fine film"\nneg "dull; too long"\n', {"header": False}),
    ],
)
def test_a_space_may_part_label_and_text(read, content, options):
    assert rows_of(read(content, "a.txt", separator=" ", **options)) == ROWS


def test_the_label_is_at_the_end_of_the_line_where_fewer_words_occur(read):
    last = read('so "good 1\nbad 0\nfine by me 1\n', separator=" ")
    assert rows_of(last) == [('so "good', "1"), ("bad", "0"), ("fine by me", "1")]
    assert last.notes == ["Took the last word of a line as its label."]
    assert read("1 bad .\n2 so so .\n3 good !\n", separator=" ").labels == ["1", "2", "3"]
    with pytest.raises(ValueError, match="line 2: column 'text' has an empty text"):
        read("1 so good .\n0\n", separator=" ")
    with pytest.raises(ValueError, match="line 3 opens a quote"):
        read('1 "so good"\n0 "so bad"\n1 "cut off\n', separator=" ")


def test_formatted_empty_cells_of_a_workbook_cost_nothing(read):
    book, content = openpyxl.Workbook(), io.BytesIO()
    for number, row in enumerate([("text", "label"), *ROWS * 100], 1):
        book.active.append(row)
        book.active.cell(number, 16_384).number_format = "0.00"
    book.active.cell(50_000, 1).number_format = "0.00"
    book.active.cell(7, 16_000, "a stray remark")
    book.save(content)
    tracemalloc.start()
    examples = read(content.getvalue(), "a.xlsx")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows_of(examples) == ROWS * 100
    assert peak < 2e6  # the padded rows would take 26 MB


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_the_limit_holds_for_what_a_folder_unpacks_to(tmp_path, monkeypatch, suffix, module):
    for label in ("pos", "neg"):
        (tmp_path / label).mkdir()
        (tmp_path / label / f"1.txt.{suffix}").write_bytes(module.compress(b"word " * 1200))
    monkeypatch.setattr(table, "MAX_BYTES", 12_000)
    assert len(read_examples(tmp_path)) == 2
    (tmp_path / "pos/2.txt").write_bytes(b"\xff")  # to read it would give another error
    with pytest.raises(ValueError, match="unpacked, holds more than the limit"):
        read_examples(tmp_path)


def test_a_folder_per_class(tmp_path):
    for path, text in {"pos/1.txt": ROWS[0][0], "neg/2": ROWS[1][0], "unsup/3.txt": "x"}.items():
        (tmp_path / "reviews" / path).parent.mkdir(parents=True)
        (tmp_path / "reviews" / path).write_text(text)
    (tmp_path / "reviews/neg/.DS_Store").write_bytes(b"\xff")
    examples = read_examples(tmp_path / "reviews")
    assert rows_of(examples) == ROWS[::-1]
    assert examples.notes == ["Left out 1 row(s) marked as unlabelled: file unsup/3.txt."]
    with pytest.raises(ValueError, match="holds the folder reviews/neg"):
        read_examples(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.zip", zipped(), "is a .zip file.*unpack it"),
        ("a.csv", gzip.compress(CSV), "is a .gz file.*name that ends in"),
        ("a.csv.gz", gzip.compress(CSV)[:-12], "cannot be unpacked"),
        ("a.pkl", pickle.dumps(ROWS), "no text file.*save it as CSV"),
        ("a.xls", b"\xd0\xcf\x11\xe0\xa1", "no text file.*save it as CSV"),
        ("a.tar.gz", gzip.compress(tarfile.TarInfo("a.csv").tobuf() + CSV), "is a .tar file"),
        ("a.arff", "% note\n@RELATION x\n", "is not a table"),
        ("a.txt", CSV.decode().encode("utf-16"), "--encoding utf-16"),
        ("a.xlsx", CSV, "not a whole .xlsx workbook"),
        ("a.xlsx", zipped(), "cannot be read as an Excel workbook"),
        ("a.xlsx", workbook(a=ROWS, b=ROWS), "several sheets. Choose with --part: 'a', 'b'"),
        ("a.xlsx", workbook(a=[*UNTIDY, [None, "x"]]), "row 7: column 'LABEL' has no label"),
        ("a.json", '[\n{"text": "a",\n"label": }]', "line 3 is not JSON"),
        ("a.json", '{"text": {"0": "a"}, "label": {"0": 1}}', "no list of rows"),
        ("a.txt", "__label__a x\n__label__a __label__b y\n", "line 2: .*a row takes one label"),
        ("a.csv", "pos;'a fine film'\nneg;'dull; too long'", "--quoting single"),
        ("a.csv", "label;text\nneg;'dull; too long'", "--quoting single"),
        ("a.csv", b"text,label\r" + b"a,1\r" * 14 + b"caf\xe9,1\r", "line 16 .*--encoding"),
        ("a.csv", "text,label\na,unlabelled\n", "has no labelled rows"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_what_cannot_be_read_is_named_with_a_way_on(read, name, content, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read(content, name)


@pytest.mark.parametrize("label", ["BMW", "MZ", "SQLi", "ID3"])
def test_a_text_file_may_begin_as_a_binary_format_does(read, label):
    assert read(f"{label},a fine film\nb,so dull\n", header=False).labels == [label, "b"]


def test_limits_hold_for_what_a_file_unpacks_to(read, monkeypatch):
    monkeypatch.setattr(table, "MAX_BYTES", 10_000)
    with pytest.raises(ValueError, match="unpacked, holds more than the limit"):
        read(gzip.compress(CSV * 1000), "a.csv.gz")
    with pytest.raises(ValueError, match="unpacked"):
        read(workbook(a=ROWS * 100), "a.xlsx")


def test_blank_cells_are_counted_in_one_message(read):
    rows = [f"text {n},{n % 2}" for n in range(15_000)]
    rows[5], rows[70], rows[900], rows[9000], rows[14_000] = ",1", " ,0", "a,", ",1", "b, "
    content = "\n".join(["text,label", *rows])
    counted = (
        r"5 of 15,000 rows .*3 in the text, 2 in the label.*7, 72, 902, 9002, 14002.*--drop-blank"
    )
    with pytest.raises(ValueError, match=counted):
        read(content)
    examples = read(content, drop_blank=True)
    assert (len(examples), examples.positions[5]) == (14_995, 8)
    assert examples.notes[0].startswith("Left out 5 row(s) with a blank cell")


def test_a_second_header_is_pointed_out_by_inspect_and_train(floodingx, small_model, tmp_path):
    body = "".join(f"film {n}\t{'pos' if n % 2 else 'neg'}\n" for n in range(140))
    (path := tmp_path / "a.tab").write_text("text\tlabel\nstring\td\nmeta\tclass\n" + body)
    note = "'d' (line 2), 'class' (line 3)"
    assert note in floodingx("inspect", path)
    floodingx(
        "train", "--file", path, "--model", small_model, "--epochs=1", "--output", tmp_path / "o"
    )
    assert note in floodingx.err
    path.write_text(path.read_text().replace("meta", ""))
    error = floodingx("inspect", path, fails=True)
    assert "'d' (line 2)" in error
    assert "line 3" in error


def write_parquet(path, labels, names=("pos", "neg"), word="film"):
    features = {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=list(names))}
    columns = {"text": [f"{word} {n}" for n in range(len(labels))], "label": labels}
    datasets.Dataset.from_dict(columns, datasets.Features(features)).to_parquet(path)
    return path


def test_parquet_keeps_its_class_names_and_its_unlabelled_rows_are_no_class(read, tmp_path):
    examples = read_examples(write_parquet(tmp_path / "a.parquet", [1, -1, 0, -1, 1]))
    assert list(examples.counts().items()) == [("pos", 1), ("neg", 2)]
    assert examples.notes == ["Left out 2 row(s) marked as unlabelled: rows 2, 4."]
    # As earlier releases read it, so that their runs still know their rows.
    numbered = read("text,label\nfilm 0,1\nfilm 2,0\nfilm 4,1\n")
    assert examples.fingerprint() == numbered.fingerprint()
    assert list(read("text,label\na,-1\nb,0\nc,1\n").counts()) == ["-1", "0", "1"]


@pytest.mark.parametrize("in_memory", [False, True])
@pytest.mark.parametrize(
    "odd",
    [
        pyarrow.array([None, 2**60], pyarrow.timestamp("us")),
        pyarrow.array([None, -(2**30)], pyarrow.date32()),
        pyarrow.array([None, 2**60], pyarrow.duration("s")),
        pyarrow.array([None, 0], pyarrow.timestamp("ms", "Mars/Olympus")),
        pyarrow.array([None, [2**60]], pyarrow.list_(pyarrow.timestamp("us"))),
        pyarrow.array([None, b"\xff"]).view(pyarrow.string()),
    ],
    ids=["timestamp", "date", "duration", "zone", "nested", "encoding"],
)
def test_a_value_that_python_cannot_hold_matters_only_in_a_used_column(tmp_path, odd, in_memory):
    arrow = pyarrow.Table.from_pylist(RECORDS).append_column("odd", odd)
    pyarrow.parquet.write_table(arrow, path := tmp_path / "a.parquet")
    source = datasets.Dataset(arrow) if in_memory else path
    assert rows_of(read_examples(source)) == ROWS
    for options in (ReadOptions(text=("odd",)), ReadOptions(label="odd")):
        with pytest.raises(ValueError, match="row 2: column 'odd' holds"):
            read_examples(source, options)


def test_a_dataset_gives_its_selected_rows_whatever_its_format():
    dataset = datasets.Dataset.from_list(RECORDS).select([1, 0]).with_format("numpy", ["label"])
    assert rows_of(read_examples(dataset)) == ROWS[::-1]


def test_named_classes_match_other_files_by_name_or_else_by_number(tmp_path):
    named = write_parquet(tmp_path / "a.parquet", [0, 1])
    (numbered := tmp_path / "b.csv").write_text("text,label\na,0\nb,1\n")
    swapped = write_parquet(tmp_path / "c.parquet", [0, 1], ("neg", "pos"), "plot")
    cases = [(named, numbered, ["pos", "neg"]), (numbered, named, ["0", "1"])]
    for train, validation, labels in [*cases, (named, swapped, ["neg", "pos"])]:
        source = DataSource(file=train, validation_file=validation)
        assert load_splits(source).validation.labels == labels


def test_a_cell_of_very_many_lines_is_refused_in_little_memory(tmp_path):
    (path := tmp_path / "a.csv").write_text('text,label\n"' + "word\n" * 2_000_000 + '",1\n')
    tracemalloc.start()
    with pytest.raises(ValueError, match=r"line 2 .*at most 100,000 lines"):
        read_examples(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * path.stat().st_size


def test_a_huge_label_is_shortened(floodingx, tmp_path):
    (path := tmp_path / "a.csv").write_text(f"text,label\na,{'x' * 10**6}\nb,y\n")
    assert len(floodingx("inspect", path) + floodingx("inspect", path, "--json")) < 1000


def test_a_file_is_read_once(tmp_path, monkeypatch):
    (path := tmp_path / "a.csv").write_bytes(CSV + b"so good,pos\nso bad,neg\n")
    opened, original = [], pathlib.Path.open
    monkeypatch.setattr(
        pathlib.Path, "open", lambda p, *a, **k: opened.append(p) or original(p, *a, **k)
    )
    load_splits(DataSource(file=path, options=ReadOptions()))
    assert opened == [path]
