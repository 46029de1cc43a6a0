"""The same model resumes, and a changed one is never served the records of another."""

import json
import re
import shutil

import numpy
import pytest
import transformers
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression

from floodingx_ext.robustness._attacks.exact import EveryEdit
from tests.finetune.test_resume import Killed, at_call, die
from tests.robustness.test_victims import (  # noqa: F401
    COUNTED,
    ROWS,
    bag_of_words,
    in_an_empty_folder,
    one_typo,
    records,
)


def labelling(*keywords):
    return lambda texts: ["pos" if set(keywords) & set(text.split()) else "neg" for text in texts]


def counting(*keywords):
    return lambda texts: [
        {"neg": 0.5, "pos": sum(word in keywords for word in text.split())} for text in texts
    ]


def fitted(head):
    return bag_of_words(head).fit(ROWS.text, ROWS.label)


def files(result):
    return {path: path.read_bytes() for path in result.output.glob("*/[!.]*")}


def assert_refused(message, earlier, model, rows, **options):
    before = files(earlier)
    with pytest.raises(ValueError, match=f"holds another run: .*{message}.*--overwrite"):
        one_typo(model, rows, output=earlier.output, **options)
    assert files(earlier) == before


@pytest.mark.parametrize("make", [labelling, counting])
@pytest.mark.parametrize("gained", ["tedious", "teidous", "wonderful"])
def test_a_function_is_attacked_again_so_that_one_new_word_shows(make, gained):
    earlier = one_typo(make("splendid"), COUNTED, min_accuracy=50)
    changed = one_typo(make("splendid", gained), COUNTED, min_accuracy=50)
    assert changed.output == earlier.output
    assert records(changed) == records(one_typo(make("splendid", gained), COUNTED, output="new"))


def test_a_gate_runs_again_with_a_new_pipeline():
    good, bad = fitted(LogisticRegression(C=100)), fitted(DummyClassifier())
    passed = [one_typo(model, ROWS, min_accuracy=60).passed for model in (good, bad, good)]
    assert passed == [True, False, True]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"model_max_length": 16}, "length limit"),
        ({"do_lower_case": False}, "tokenizer"),
        ({"truncation_side": "left"}, "tokenizer"),
    ],
)
def test_a_saved_model_with_the_same_weights_may_have_changed(trained, tmp_path, setting, message):
    earlier = one_typo(shutil.copytree(trained, "model"), ROWS, examples=4)
    file = tmp_path / "model/tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | setting))
    assert_refused(message, earlier, "model", ROWS)


def test_a_saved_model_resumes_until_its_configuration_changes(trained, tmp_path, capsys):
    earlier = one_typo(shutil.copytree(trained, "model"), ROWS, examples=4)
    one_typo("model", ROWS, examples=6)
    assert re.search(r"4 of \d examples are already done", capsys.readouterr().err)
    file = tmp_path / "model/config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"layer_norm_eps": 1.0}))
    assert_refused("differs in its settings", earlier, "model", ROWS)
    in_memory = transformers.pipeline("text-classification", str(trained), device="cpu")
    assert_refused("differs in its weights", earlier, in_memory, ROWS)


def test_rows_that_moved_are_not_taken_for_each_other(trained, tmp_path):
    ROWS.to_csv("rows.csv", index=False)
    earlier = one_typo(trained, tmp_path / "rows.csv")
    assert_refused("numbered differently", earlier, trained, ROWS)


def test_overwrite_deletes_nothing_for_a_model_that_is_refused():
    earlier = one_typo(labelling("splendid"), COUNTED)
    before = files(earlier)
    for model in (lambda t: ["yes"] * len(t), lambda t: [{"neg": numpy.nan, "pos": 1}] * len(t)):
        with pytest.raises(ValueError, match=r"--label-map|not finite"):
            one_typo(model, COUNTED, overwrite=True)
    assert files(earlier) == before


def test_a_folder_without_records_belongs_to_no_model_yet():
    with at_call(EveryEdit, "attack", 1, die), pytest.raises(Killed):
        one_typo(labelling("film"), COUNTED)
    assert one_typo(labelling("splendid"), COUNTED).accuracy == 60
