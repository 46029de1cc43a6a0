"""The same model resumes, and a changed one is never served the records of another."""

import json
import pickle
import re
import shutil

import numpy
import pandas
import pytest
import transformers
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier

from floodingx_ext import _edits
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
def test_a_rule_resumes_until_it_gains_any_word(make, capsys):
    one_typo(make("splendid"), COUNTED, examples=4)
    earlier = one_typo(make("splendid"), COUNTED)
    assert "4 of 10 examples are already done" in capsys.readouterr().err
    assert records(earlier) == records(one_typo(make("splendid"), COUNTED, output="whole"))
    word = "tedious"
    for gained in ["wonderful", *(typo.apply(word) for typo in _edits.typos(word))]:
        assert_refused("differently", earlier, make("splendid", gained), COUNTED)
    assert one_typo(make("splendid", "wonderful"), COUNTED, overwrite=True).accuracy == 60


def test_scikit_learn_and_its_function_resume_without_attacking_again(capsys):
    model = fitted(LogisticRegression())
    copy = pickle.loads(pickle.dumps(model))
    rows = ROWS.assign(label=(ROWS.label == "pos").astype(int))
    for first, second, data in [
        (model, copy, ROWS),
        (model.predict_proba, copy.predict_proba, rows),
    ]:
        earlier = one_typo(first, data)
        capsys.readouterr()
        assert one_typo(second, data, examples=5)["one-typo"]["examples"] == 5
        assert "attacking them again" not in capsys.readouterr().err
    changed = fitted(LogisticRegression(C=2))
    assert_refused("a sample of texts", earlier, changed.predict_proba, rows)


def test_a_slight_change_to_a_scikit_learn_model_is_seen():
    def with_threshold(threshold, **options):
        return fitted(FixedThresholdClassifier(LogisticRegression(**options), threshold=threshold))

    earlier = one_typo(with_threshold(0.5), ROWS)
    assert_refused("threshold", earlier, with_threshold(0.5001), ROWS)
    assert_refused("a sample of texts", earlier, with_threshold(0.5, C=1.01), ROWS)


def test_another_devices_rounding_is_no_other_model(capsys):
    model = fitted(LogisticRegression())

    def rounded_to(dtype):
        return lambda texts: pandas.DataFrame(
            model.predict_proba(texts).astype(dtype), columns=model.classes_
        )

    for dtype in (numpy.float64, numpy.float32, numpy.float16):
        one_typo(rounded_to(dtype), ROWS)
    assert capsys.readouterr().err.count("40 of 40 examples are already done") == 2


def test_the_last_digit_of_a_sure_answer_is_no_other_model():
    def sure(doubt):
        scores = {"neg": {"neg": 1 - doubt, "pos": doubt}, "pos": {"neg": doubt, "pos": 1 - doubt}}
        return lambda texts: [scores[label] for label in labelling("splendid")(texts)]

    assert [one_typo(sure(doubt), COUNTED).accuracy for doubt in (6e-8, 0)] == [60, 60]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"model_max_length": 16}, "length limit is 40, not 16"),
        ({"do_lower_case": False}, "tokenizer"),
        ({"truncation_side": "left"}, "tokenizer"),
    ],
)
def test_a_saved_model_with_the_same_weights_may_have_changed(trained, tmp_path, setting, message):
    earlier = one_typo(shutil.copytree(trained, "model"), ROWS, examples=4)
    file = tmp_path / "model/tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | setting))
    assert_refused(message, earlier, "model", ROWS)


def test_a_model_is_the_same_in_memory_until_its_settings_change(trained, capsys):
    earlier = one_typo(trained, ROWS, examples=4)
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    tokenizer = transformers.AutoTokenizer.from_pretrained(trained)
    one_typo(load(trained), ROWS, tokenizer=tokenizer, examples=6, output=earlier.output)
    assert re.search(r"4 of \d examples are already done", capsys.readouterr().err)
    changed = load(trained, layer_norm_eps=1.0)
    assert_refused("a sample of texts", earlier, changed, ROWS, tokenizer=tokenizer)


@pytest.mark.parametrize("checksum", [None, "of a pickle"])
def test_a_folder_without_a_probe_is_checked_by_attacking_again(checksum, capsys):
    earlier = one_typo(model := fitted(LogisticRegression()), ROWS)
    file = earlier.output / "one-typo/settings.json"
    stored = json.loads(file.read_text())
    del stored["probe"], stored["traits"]
    stored["sha256"]["weights"] = checksum
    file.write_text(json.dumps(stored))
    other = bag_of_words(LogisticRegression()).fit(ROWS.text[:4], ROWS.label[:4])
    assert_refused("differently", earlier, other, ROWS)
    for _ in range(2):
        one_typo(model, ROWS)
    printed = capsys.readouterr().err
    assert (printed.count("40 of 40 examples are already"), printed.count("them again")) == (2, 1)


def test_rows_that_moved_are_not_taken_for_each_other(tmp_path):
    COUNTED.to_csv("rows.csv", index=False)
    earlier = one_typo(labelling("splendid"), tmp_path / "rows.csv")
    assert_refused("numbered differently", earlier, labelling("splendid"), COUNTED)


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
