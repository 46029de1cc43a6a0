"""Verdicts on models that trained on edits."""

import itertools
import json
import shlex
from pathlib import Path

import pytest
import transformers

from floodingx_ext.finetune import train
from floodingx_ext.finetune._train import StoredRun
from floodingx_ext.finetune._train.learner import Learner
from floodingx_ext.robustness import attack, compare
from tests.finetune.helpers import assert_same_run, write_rows
from tests.finetune.test_resume import at_call, die
from tests.robustness.test_compare import options  # noqa: F401

# ruff: noqa: F811

EXACT = ["one-typo", "one-synonym"]
CAVEAT = "was trained on the same kind of edits that judged it"


@pytest.fixture
def training(small_model, options, tmp_path):
    own = {"batch_size": 8, "learning_rate": 0.01, "epochs": 12, "validation_share": 0.3}
    own |= {"data": write_rows(tmp_path / "rows.csv", 80), "model": small_model}
    return own | {"wordnet": options["wordnet"], "device": "cpu"}


def test_the_baseline_stays_plain_and_each_method_gets_the_edits(training):
    flooded = {"edits": 0.5, "probe_batches": 3}
    verdict = compare(attacks=EXACT, methods="flooding-x-two-runs", **flooded, **training)
    names = ["Plain training", "Training on edits", "Two-run Flooding-X with edits"]
    assert list(verdict.figures) == names
    assert [found.trained_on_the_edits for found in verdict.comparisons] == [names[1:2], names[2:]]
    for text in (" ".join(repr(verdict).split()), verdict.page.read_text()):
        assert text.count(CAVEAT) == 2
    runs = verdict.page.parent / "rows.csv"
    alone = train(method="plain", group_by_length=True, **training)
    assert_same_run(runs / "plain-seed42/model", alone.output)
    alone = train(method="flooding-x-two-runs", group_by_length=True, **flooded, **training)
    assert_same_run(runs / "flooding-x-two-runs+edits-seed42/model", alone.output)


def test_a_verdict_without_a_gain_leads_to_edits(training, floodingx):
    verdict = compare(attacks=EXACT, methods="label-smoothing", smoothing=1e-6, **training)
    assert verdict.comparisons[0].outcome == "not shown"
    assert verdict.next_step.startswith("Train on edits")
    assert CAVEAT not in str(verdict.comparisons[0])
    floodingx(*shlex.split(verdict.next_command)[1:])
    stored = json.loads(verdict.page.with_suffix(".json").read_text())
    assert list(stored["figures"]) == ["Plain training", "Training on edits", "Label smoothing"]
    assert not stored["next_step"].startswith("Train on edits")
    with at_call(Learner, "step", 1, die):  # all three are kept, whichever the command names
        again = compare(attacks=EXACT, methods="label-smoothing", smoothing=1e-6, **training)
    assert again.figures.keys() == stored["figures"].keys()


@pytest.mark.parametrize(
    ("recipe", "name", "folder"),
    [
        ({"edits": 0.25}, "Training on edits", "plain+edits"),
        ({"methods": "consistency"}, "Consistency training", "consistency"),
    ],
)
def test_a_file_becomes_a_saved_model_that_is_harder(training, recipe, name, folder):
    # Only "good" is long enough for a typo, which gives a token that plain training never sees.
    texts = map(" ".join, itertools.product(["the", "was", "a", "and"], repeat=3))
    training["data"].write_text("text,label\n" + "".join(f"{t} good,1\n{t} the,0\n" for t in texts))
    verdict = compare(attacks="one-typo", edit_kind="typos", **recipe, **training)
    (found,), runs = verdict.comparisons, verdict.page.parent / "rows.csv"
    assert (found.name, found.outcome, found.trained_on_the_edits) == (name, "harder", [name])
    assert str(found).startswith(f"The model '{name}' is harder against typos than")
    assert verdict.figures[name][0]["accuracy"]["exact"] == 100
    saved = runs / f"{folder}-seed42/model"
    assert verdict.model_to_use == str(saved)
    assert not any("more examples" in note for note in verdict.notes)  # the others have no typo
    assert (
        transformers.pipeline("text-classification", str(saved))("the a was goood")[0]["label"]
        == "1"
    )
    baseline = StoredRun(runs / "plain-seed42/model").description()["settings"]
    assert (baseline["edits"], baseline["edit_kind"]) == (None, "both")


def test_only_attacks_with_the_trained_kind_of_edit_say_so(training, options):
    plain = train(method="plain", **training)
    taught = train(method="plain", edits=0.5, edit_kind="typos", **training)
    assert StoredRun(taught.output).description()["settings"]["edits"] == 0.5
    result = attack(taught, attack=EXACT, **options)
    assert "trained on the kind of edits" in result["one-typo"]["notes"][0]
    assert result["one-synonym"]["notes"] == []
    assert repr(result).count("trained on the kind of edits") == 1
    for name, expected in [("one-typo", ["taught"]), ("one-synonym", [])]:
        models = {"taught": taught, "plain": plain}
        verdict = compare(models=models, attacks=name, **options)
        assert verdict.comparisons[0].trained_on_the_edits == expected


@pytest.mark.parametrize("recipe", [{"edits": 0.5}, {"methods": ["consistency", "freelb"]}])
def test_missing_wordnet_shows_before_the_baseline_trains(training, tmp_path, recipe):
    with pytest.raises(ValueError, match="Synonyms need WordNet"):
        compare(attacks="one-typo", **recipe, **training | {"wordnet": tmp_path})
    assert not Path("runs").exists()
