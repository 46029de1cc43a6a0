"""The rows that judge a model, the figure of each class, and the two gates."""

import json
import sys

import pandas
import pytest
from scipy import stats

from floodingx_ext._edits import typos
from floodingx_ext.finetune import train
from floodingx_ext.robustness import attack, compare
from floodingx_ext.robustness._attacks.folder import AttackFolder
from tests.finetune.helpers import make_rows, write_rows
from tests.robustness.test_compare import options  # noqa: F401
from tests.robustness.test_exact import frame, numbered

# ruff: noqa: F811


def filter_of(*keywords):
    return lambda texts: ["abuse" if set(keywords) & set(t.split()) else "fine" for t in texts]


def trade(rare, lost, total):
    """Return rows, an old filter, and a new one that loses some abuse and gains as many others."""
    rows = [("you are odious, a pig", "abuse")] * lost + [("that cad pig", "abuse")] * (rare - lost)
    rows += [("my pet hog here", "fine")] * lost + [("a nice day", "fine")] * (total - rare - lost)
    return numbered(rows), filter_of("pig", "hog"), filter_of("cad", "odious,")


@pytest.mark.parametrize(
    ("rare", "lost", "total"), [(100, 70, 1000), (43, 17, 2000), (12, 12, 3000), (300, 120, 600)]
)
def test_a_lost_class_fails_the_gate_although_the_whole_has_not_moved(options, rare, lost, total):
    rows, old, new = trade(rare, lost, total)
    given = {"attacks": "one-typo", "fail_if_easier": True, **options}
    verdict = compare(rows, models={"old": old, "new": new}, **given)
    (found,) = verdict.comparisons
    assert found.gains["exact"]["low"] < 0 < found.gains["exact"]["high"]
    assert (found.easier_classes, verdict.passed) == (["abuse"], False)
    assert verdict.failures == ["new is easier to attack than old in the class 'abuse'."]
    assert verdict.classes["old"]["abuse"]["examples"] >= min(rare, 50)
    assert verdict.classes["old"]["abuse"]["exact"]["value"] == 100
    kept = verdict.classes["new"]["abuse"]["exact"]
    assert kept["low"] <= 100 * (rare - lost) / rare <= kept["high"]
    for text in (repr(verdict), verdict.page.read_text()):
        assert f"{kept['value']:.1f} ({kept['low']:.1f} to {kept['high']:.1f})" in text
    stored = json.loads(verdict.page.with_suffix(".json").read_text())
    assert (stored["classes"], stored["passed"]) == (verdict.classes, False)
    assert compare(rows, models={"old": old, "same": old}, **given).passed


def test_a_gain_overall_is_not_harder_beside_a_lost_class(options):
    rows, old, new = trade(rare=40, lost=30, total=200)
    rows = pandas.concat([rows, numbered([("one fat hog here", "fine")] * 100)])
    given = {"attacks": "one-typo", "examples": 300, **options}
    (found,) = compare(rows, models=[old, new], **given).comparisons
    assert found.gains["exact"]["low"] > 0
    assert (found.outcome, found.is_behind) == ("not shown", True)


def test_extra_rows_of_a_rare_class_leave_the_overall_figure_that_of_the_file(options):
    rows, _, new = trade(rare=60, lost=60, total=3000)
    result = attack(new, rows, attack="one-typo", min_accuracy=95, **options)
    assert result["one-typo"]["examples"] == 200
    assert result["one-typo"]["aua"]["low"] < 98 < result["one-typo"]["aua"]["high"]
    low, high = stats.binomtest(0, 50).proportion_ci(method="wilson")
    abuse = result.classes["abuse"]
    assert (abuse["examples"], abuse["clean"]["value"]) == (50, 100)
    assert abuse["exact"] == pytest.approx({"value": 0, "low": 100 * low, "high": 100 * high})
    assert result.passed
    assert not attack(new, rows, attack="one-typo", min_accuracy=100, **options).passed


@pytest.mark.parametrize("repeat", [str, str.upper, " {} ".format])
def test_repeated_rows_do_not_narrow_an_interval(options, repeat):
    rows, _, new = trade(rare=10, lost=5, total=30)
    thrice = pandas.concat([rows, *[rows.assign(text=rows.text.map(repeat))] * 2])
    once, repeated = (
        attack(new, own, attack="one-typo", overwrite=True, **options) for own in (rows, thrice)
    )
    assert repeated["one-typo"]["aua"] == once["one-typo"]["aua"]
    assert "60 row(s) repeat another row's text, and are left out." in repeated.notes


@pytest.mark.parametrize("uneditable", ["ok", "12345 67890", "a <mask> b", "\N{THUMBS UP SIGN}"])
def test_rows_without_an_edit_are_counted_apart(options, uneditable):
    rows = [(uneditable, "fine")] * 60 + [("so odious", "abuse")] * 40
    result = attack(
        filter_of("odious"), numbered(rows), attack="one-typo", min_accuracy=50, **options
    )
    assert (result["one-typo"]["examples"], result.accuracy, result.passed) == (40, 0, False)
    assert "60 of 100 rows have no word to edit, and are left out." in result.notes


def attacked_texts(folder):
    return {record["original"] for record in AttackFolder(folder / "one-typo").records()}


def test_no_model_is_judged_on_rows_that_it_or_its_rival_trained_on(small_model, options, tmp_path):
    file = write_rows(tmp_path / "rows.csv", 60)
    given = {"model": small_model, "method": "plain", "epochs": 1, "device": "cpu"}
    runs = [
        train(file, validation_share=0.5, split_seed=seed, output=str(seed), **given)
        for seed in (1, 2)
    ]
    held_out = [{text for (text,) in run.validation.texts if typos(text)} for run in runs]
    assert 0 < len(held_out[0] & held_out[1]) < len(held_out[0])
    result = attack("1", file, attack="one-typo", **options)
    assert attacked_texts(result.output) == held_out[0]
    for data in (file, None):
        compare(data, models=["1", "2"], attacks="one-typo", output="both", overwrite=True)
        assert attacked_texts(tmp_path / "both/given/2-2") == held_out[0] & held_out[1]
    seen = frame(*(row for row in make_rows(60) if (row[0],) not in runs[0].validation.texts))
    with pytest.raises(ValueError, match=r"Every text .* was trained on"):
        attack("1", seen, attack="one-typo", **options)


def test_the_verdict_says_that_no_search_ran(options, monkeypatch):
    def scores(texts):
        return [{"abuse": float("pig" in text), "fine": 0.5} for text in texts]

    monkeypatch.setitem(sys.modules, "textattack", None)
    verdict = compare(trade(10, 5, 30)[0], models=[scores, scores], **options)
    for text in (repr(verdict), verdict.page.read_text(), str(verdict.as_json())):
        assert "No search ran, because TextAttack is not installed." in text
