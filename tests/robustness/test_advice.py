"""A verdict is read at a glance, and the command that it advises runs as printed."""

import json
import shlex
from pathlib import Path

import pytest

from floodingx_ext.finetune._train import StoredRun
from floodingx_ext.finetune._train.learner import Learner
from floodingx_ext.robustness import attack, compare
from floodingx_ext.robustness._attacks.folder import AttackFolder
from floodingx_ext.robustness._judging import judge
from tests.finetune.test_resume import at_call, die
from tests.finetune.test_two_runs import scripted_accordance
from tests.robustness.test_compare import options  # noqa: F401
from tests.robustness.test_edits import training  # noqa: F401

# ruff: noqa: F811

STEPS = 12 * 7
TYPOS = {"edits": 0.5, "edit_kind": "typos"}


@pytest.fixture
def quick(training):
    return training | {"attacks": "one-typo"}


def follow(verdict, floodingx):
    """Return the verdict of the advised command."""
    assert repr(verdict).endswith(f"\n  {verdict.next_command}")
    return json.loads(floodingx(*shlex.split(verdict.next_command)[1:], "--json"))


def model_of(verdict, recipe):
    return verdict.page.parent / f"rows.csv/{recipe}-seed42/model"


@pytest.mark.parametrize("outcome", ["harder", "easier", "not shown"])
def test_the_advice_on_trained_and_on_given_models_runs(quick, floodingx, monkeypatch, outcome):
    monkeypatch.setattr(judge, "outcome_of", lambda *_: outcome)
    trained = compare(**quick, **TYPOS)
    plain, edited = model_of(trained, "plain"), model_of(trained, "plain+edits")
    headline, to_use = repr(trained).split("\n\n")[:2]
    assert outcome in headline
    assert to_use == f"The model to use: {edited if outcome == 'harder' else plain}"
    assert max(map(len, repr(trained).splitlines()[:-1])) <= 100
    assert "Calibration" not in repr(trained)
    assert "Calibration" in trained.page.read_text()

    given = compare(models=[plain, edited], attacks="one-typo", device="cpu")
    if outcome != "harder":  # it trains anew, as these two were trained, and elsewhere
        assert "--epochs 12 " in given.next_command
        assert "--learning-rate 0.01 " in given.next_command
        assert f"--output {given.page.parent}-edits" in given.next_command
    monkeypatch.setattr("floodingx_ext.robustness._verdict.advice.can_search", lambda: False)
    for verdict in (trained, compare(models=[plain, edited], attacks="one-typo", device="cpu")):
        assert follow(verdict, floodingx)["comparisons"][0]["outcome"] == outcome


def test_training_anew_keeps_the_clipping_and_the_limit_on_memory(quick):
    trained = compare(**quick | {"epochs": 1}, **TYPOS, micro_batch_size=4, clip=0.5)
    given = compare(models=[model_of(trained, "plain")] * 2, attacks="one-typo", device="cpu")
    assert "--clip 0.5 --micro-batch-size 4 " in given.next_command


def test_a_model_that_has_not_learned_is_trained_for_longer(quick, floodingx):
    verdict = compare(**quick | {"epochs": 1, "learning_rate": 1e-6}, **TYPOS)
    assert (verdict.comparisons[0].outcome, verdict.model_to_use) == ("void", None)
    assert "--epochs 3" in verdict.next_command
    assert follow(verdict, floodingx)["examples"] == verdict.examples


def test_levels_below_the_lowest_loss_lead_to_higher_ones(quick, floodingx):
    verdict = compare(levels=[1e-9, 1e-8], **quick)
    assert "sweep higher" in verdict.next_step
    assert "never reversed a step" in " ".join(repr(verdict).split())
    stored = follow(verdict, floodingx)
    assert stored["sweep"]["best"] > 1e-8
    assert stored["comparisons"][0]["outcome"] != "void"


def test_a_run_without_a_turn_leads_to_a_sweep(quick, floodingx, monkeypatch):
    scripted_accordance(monkeypatch, [-0.9])
    verdict = compare(**quick)
    assert "Accordance gave no level" in verdict.next_step
    (search,) = follow(verdict, floodingx)["sweep"]["searches"]
    assert (search["low_source"], search["high_source"]) == ("lowest loss", "loss of guessing")
    assert "(half the loss of guessing)" in verdict.page.read_text()


def test_the_sweep_that_train_advises_runs(quick, floodingx, monkeypatch):
    scripted_accordance(monkeypatch, [-0.9])
    flags = "--file rows.csv --batch-size 8 --learning-rate 0.01 --epochs 12 --validation-share 0.3"
    printed = floodingx("train", "--model", quick["model"], "--device=cpu", *flags.split())
    command = shlex.split(printed.splitlines()[-1])[1:]
    assert "did best on" in floodingx(*command, "--attacks=one-typo")


def test_overwrite_replaces_only_the_run_that_differs(quick):
    compare(levels=0.1, **quick, **TYPOS)
    changed = quick | TYPOS | {"levels": 0.1, "edits": 0.25}
    with pytest.raises(ValueError, match="--overwrite"):
        compare(**changed)
    with at_call(Learner, "step", STEPS + 1, die):
        verdict = compare(overwrite=True, **changed)
    assert StoredRun(model_of(verdict, "plain+edits")).description()["settings"]["edits"] == 0.25


def test_a_swept_model_is_never_judged_on_the_rows_that_chose_it(quick):
    def rows(folder):
        return {record["row"] for record in AttackFolder(Path(folder, "one-typo")).records()}

    best = model_of(compare(levels=0.1, **quick), "flooding-0.1")
    later = attack(best, attack="one-typo", output="later", device="cpu")
    assert rows(later.output) == rows(best.parent)
    assert not rows(later.output) & rows(best.parent / "choosing")
