"""Reading a user's file: every row arrives whole, or the error says where and why."""

import csv
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from floodingx_ext.data import _table as table
from floodingx_ext.data import read_examples
from floodingx_ext.data._table import ReadOptions
from tests.reference import run_python

ROWS = [('a "fine" film, really', "pos"), ("NA", "neg"), ("dull; slow", "neg")]
PLAIN = 'a "fine" film, really\tpos\nNA\tneg\ndull; slow\tneg\n'
QUOTED = '"a ""fine"" film, really",pos\nNA,neg\ndull; slow,neg\n'


@pytest.fixture
def read(tmp_path):
    def run(content, name="rows.csv", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_examples(tmp_path / name, ReadOptions(**options))

    return run


def rows_of(examples):
    return [(*texts, label) for texts, label in zip(examples.texts, examples.labels, strict=True)]


@pytest.mark.parametrize(
    "content",
    [
        "sentence\tlabel\n" + PLAIN,
        "text,label\n" + QUOTED,
        "\ufeffText,LABEL\r\n" + QUOTED.replace("\n", "\r\n"),
        ("text,label\n" + QUOTED).replace("\n", "\r"),
        'text\tlabel\n"a ""fine"" film, really"\tpos\nNA\tneg\ndull; slow\tneg',
        'id;label;review\n1;pos;"a ""fine"" film, really"\n2;neg;NA\n3;neg;"dull; slow"',
        '"text"|"label"\n"a ""fine"" film, really"|"pos"\n"NA"|"neg"\n"dull; slow"|"neg"\n',
        "Reviews, March\n\nsep=,\ntext,label\n\n,\n" + QUOTED + ",\n \n",
        "text,label,,\n" + QUOTED,
        "text,label\n" + QUOTED.replace("\n", ",,\n"),
        'label, text\npos, "a ""fine"" film, really"\n neg , NA\nNEG,dull; slow\n',
        "text,label\n" + QUOTED.replace("NA,", "text,label\nNA,"),
        ',text,label\n0,"a ""fine"" film, really",pos\n1,NA,neg\n2,dull; slow,neg\n',
    ],
)
def test_files_as_people_save_them(read, content):
    assert rows_of(read(content)) == ROWS


TEXTS = st.text(st.sampled_from("ab \"\t,;|\n'\\é\u2028"), min_size=1, max_size=12).filter(
    str.strip
)


@given(
    st.lists(st.tuples(TEXTS, st.sampled_from(["yes", "no"])), min_size=1, max_size=8),
    st.sampled_from("\t,;|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from([1, -1]),
)
def test_whatever_a_csv_writer_writes_comes_back(tmp_path_factory, rows, separator, quoting, order):
    content = io.StringIO()
    writer = csv.writer(content, delimiter=separator, quoting=quoting)
    writer.writerows(row[::order] for row in [("text", "label"), *rows])
    path = tmp_path_factory.mktemp("csv") / "rows"
    path.write_bytes(content.getvalue().encode())
    assert rows_of(read_examples(path)) == [(text.strip(), label) for text, label in rows]


@given(st.lists(st.text('ab ",', min_size=1, max_size=6).filter(str.strip), max_size=8))
def test_unbalanced_quotes_in_tsv_merge_no_rows(tmp_path_factory, texts):
    texts = ['"opened', *texts, 'closed"']
    path = tmp_path_factory.mktemp("tsv") / "rows"
    path.write_text("sentence\tlabel\n" + "".join(f"{text}\t1\n" for text in texts))
    assert rows_of(read_examples(path)) == [(text.strip(), "1") for text in texts]


@pytest.mark.parametrize(
    "content",
    ['text,label\ngood,1\n"so good,1\nso bad",0\n', 'label,text\n0,bad\n1,"so good\n0,so bad"\n'],
)
def test_stray_quotes_that_make_valid_csv_are_not_guessed_at(read, content):
    with pytest.raises(ValueError, match=r"line 3 opens a quote .* --quoting none"):
        read(content)
    assert len(read(content, quoting="none")) == 3
    assert len(read(content, quoting="csv")) == 2


def test_a_text_may_be_longer_than_the_csv_module_allows(read):
    assert len(read(f"text,label\n{'word ' * 50_000},1\n").texts[0][0]) == 249_999


@pytest.mark.parametrize("limit", [5, 2**31 - 1])
def test_the_callers_limit_on_a_csv_cell_is_neither_obeyed_nor_lowered(read, request, limit):
    before = csv.field_size_limit(limit)
    request.addfinalizer(lambda: csv.field_size_limit(before))
    assert rows_of(read(QUOTED, header=False)) == ROWS
    assert rows_of(read("text,label\n" + QUOTED)) == ROWS
    assert csv.field_size_limit() >= limit


def test_json_lines_and_parquet(read, tmp_path):
    records = [{"id": 7, "text": text, "label": label} for text, label in ROWS]
    assert rows_of(read("\n\n".join(map(json.dumps, records)), "rows.JSONL")) == ROWS
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "rows.parquet")
    assert rows_of(read_examples(tmp_path / "rows.parquet")) == ROWS


def test_whole_number_labels_are_one_class_however_written_and_sort_by_value(read):
    examples = read("text,label\na,10\nb,2\nc,2.0\nd,2.00\ne,-1\n")
    assert list(examples.counts().items()) == [("-1", 1), ("2", 3), ("10", 1)]
    assert read('{"text": 1984, "label": 2.0}', "a.jsonl").counts() == {"2": 1}


def test_spellings_of_a_label_are_one_class(read):
    labels = ["café", "café", "cafe\u0301", "CAFÉ.", "\uff43afé", "C", "C++"]
    content = "text,label\n" + "".join(f"a,{label}\n" for label in labels)
    assert read(content).counts() == {"C": 1, "C++": 1, "café": 5}


BODY = [("what a film this is", "x"), ("not my kind of film", "y"), ("a true delight to see", "x")]
BODY += [("I left very early on", "y")]


@pytest.mark.parametrize(
    ("header", "row", "options", "texts", "label"),
    [
        ("", "{0},{1}", {}, ["1"], "2"),
        ("Message,x", "{0},{1}", {}, ["Message"], "x"),
        ("0,1", "{0},{1}", {}, ["0"], "1"),
        ("Meinung;Urteil", "{0};{1}", {}, ["Meinung"], "Urteil"),
        ("Umfrage\nMeinung;Urteil", "{0};{1}", {}, ["Meinung"], "Urteil"),
        ("", "{1},{0},{0} too", {}, ["2", "3"], "1"),
        (
            "Quality\t#1 ID\t#1 String\t#2 String",
            "{1}\t5\t{0}\t{0}",
            {},
            ["#1 String", "#2 String"],
            "Quality",
        ),
        (
            "hypothesis,premise,gold_label",
            "{0},{0},{1}",
            {},
            ["premise", "hypothesis"],
            "gold_label",
        ),
        ("title,text,label,category", "{0},{0},{1},z", {}, ["text"], "label"),
        ("a,b,c", "{0},{0},{1}", {"text": ("B", "a"), "label": "c"}, ["b", "a"], "c"),
        ("", "{0}:{0}:{1}", {"text": ("2",), "label": "3", "separator": ":"}, ["2"], "3"),
    ],
)
def test_columns_are_chosen(read, header, row, options, texts, label):
    examples = read("\n".join([header, *(row.format(*cells) for cells in BODY)]), **options)
    assert (examples.text_columns, examples.label_column) == (texts, label)
    assert examples.counts() == {"x": 2, "y": 2}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", "text,label\n", "has no rows"),
        ("a.csv", "text\ngood\nbad\n", "is not a table"),
        ("a.csv", "id,text\n1,good\n2,bad\n", "no column that is clearly the label.*'id', 'text'"),
        ("a.csv", "id,label\n1,a\n2,b\n", "no column that is clearly the text"),
        ("a.csv", "id,text,split\n1,a,train\n2,b,train\n3,c,test\n4,d,test\n", "--label"),
        ("a.csv", "text,review,label\na,b,1\n", "could be the text: 'text', 'review'"),
        ("a.csv", "text,label,label\na,0,1\n", "could be the label"),
        ("a.csv", "text,label\ngood,1\nso, so,0\n", "line 3 has 3 cell.*needs quotes"),
        ("a.csv", 'text,label\n"two\nlines",1\n ,0\n', "line 4: column 'text' has an empty text"),
        ("a.csv", "text,label\ngood,1\nbad,\n", "line 3: column 'label' has no label"),
        ("a.csv", "text,label\ngood,1\nbad,0.5\n", "line 3: .*whole number"),
        ("a.csv", "text,label\ngood,1\nbad,\x1b[2J\n", r"line 3: .*\\x1b.*invisible"),
        ("a.csv", 'text,label\ngood,1\n"cut off,0\n', "line 3 opens a quote"),
        ("a.csv", "text,label\n" + "".join(f"a,{i}\n" for i in range(30)), "30 different labels"),
        ("a.csv", "the one odd row here,z\nsome text,x\nmore text,x\n", "--header or --no-header"),
        ("a.tsv", "lost its label\nsome text\tx\nmore text\tx\n", "line 1 has one cell"),
        ("a.tsv", 'text\tlabel\n"a" b\t1\nc\t0\nd\n', "line 4 has 1 cell"),
        ("a.csv", b"text,label\ngood,1\ncaf\xe9,1\n", "line 3 is not UTF-8"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": "b"}', "line 2: .*has no label"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b", "label": 1}', "line 1: .*has no label"),
        ("a.jsonl", '{"text": "a", "label": NaN}', "line 1: .*has no label"),
        ("a.jsonl", '{"text": null, "label": 1}', "line 1: .*has no text"),
        ("a.jsonl", '{"text": "a", "label": [1, 2]}', "a row takes one label"),
        ("a.jsonl", '{"text": "a\\ud83d", "label": 1}', "surrogate"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": ', "line 2 is not JSON"),
        ("a.jsonl", "[" * 100_000, "line 1 is not JSON"),
        ("a.json", '["a", 1]', "each row must hold one object or one array"),
        ("a.json", '[["a", 1], ["b"]]', "row 2 .*an array of 2 value"),
        (
            "a.jsonl",
            '["a b", 1]\n\n["b c", ["x","y"]]\n["c d", 1]',
            "line 3: .*a row takes one label",
        ),
        ("a.txt", "pos a fine film\nneg dull\n", "--separator space"),
        *(
            ("a.tsv", f"text\tlabel\na\t4\nb\t{cell}\n", "line 3: .*a row takes one label")
            for cell in ("4,27", "4,27,3", "4; 27", "4|27", "4 27", "[4 27]", "['joy', 'fear']")
        ),
        ("a.parquet", "text,label\n", "cannot be read as Parquet"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_files_are_named(read, name, content, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read(content, name)


def test_a_first_row_is_neither_lost_for_its_label_nor_taken_for_a_header_silently(read):
    assert len(read("what is this,question\nit is fine,comment\nwho is it,question\n")) == 3
    assert "--no-header" in read("so good,a\nso bad,b\ntoo bad,b\n").notes[0]


def test_a_named_column_must_exist(read):
    with pytest.raises(
        ValueError, match=r"no column 'stars', which --label names.*'text', 'label'"
    ):
        read("text,label\n" + QUOTED, label="stars")


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "big.csv").open("wb") as file:
        file.truncate(2 * table.MAX_BYTES)
    with pytest.raises(ValueError, match="more than the limit of 1 GB"):
        read_examples(tmp_path / "big.csv")


def test_inspect_tells_what_was_read_and_what_was_passed_over(floodingx, tmp_path):
    (tmp_path / "a.csv").write_text("Title\nid,text,label\n1,a,Pos\n2,b,pos\n3,c,pos\n4,d,neg\n")
    assert json.loads(floodingx("inspect", tmp_path / "a.csv", "--json")) == {
        "source": str(tmp_path / "a.csv"),
        "rows": 4,
        "text_columns": ["text"],
        "label_column": "label",
        "labels": {"neg": 1, "pos": 3},
        "notes": [
            "Skipped 1 line(s) above the header, which is line 2.",
            "Read the label 'Pos' as 'pos'.",
            "Columns not used: 'id'.",
        ],
    }
    assert "neg (1), pos (3)" in floodingx("inspect", tmp_path / "a.csv")


@pytest.mark.slow
def test_inspect_imports_no_model_code():
    result = run_python("-X", "importtime", "-m", "floodingx_ext", "inspect", "examples/sample.tsv")
    assert "80 rows" in result.stdout
    assert " transformers" not in result.stderr
