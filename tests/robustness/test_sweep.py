"""``compare --levels``."""

import json
import shlex

import numpy
import pytest

from floodingx_ext.finetune import find_level, train
from floodingx_ext.finetune._train.learner import Learner
from floodingx_ext.robustness import compare
from floodingx_ext.robustness._attacks.folder import AttackFolder
from floodingx_ext.robustness._verdict.figure import draw_sweep
from tests.finetune.helpers import assert_same_run
from tests.finetune.test_resume import Killed, at_call, die
from tests.robustness.test_compare import options  # noqa: F401
from tests.robustness.test_edits import training  # noqa: F401

# ruff: noqa: F811

STEPS = 12 * 7


def survivors(folder):
    return {r["row"]: r["outcome"] == "failed" for r in AttackFolder(folder / "one-typo").records()}


def test_the_best_level_is_picked_on_some_rows_and_judged_on_others(training, options):
    given = options | training | {"attacks": ["one-typo", "char-edit"], "edits": 0.5}
    verdict = compare(levels=[0.3, 0.02, 5], **given)
    runs, sweep = verdict.page.parent / "rows.csv", verdict.sweep
    assert [own["level"] for own in sweep.levels] == [0, 0.02, 0.3, 5]
    scores = {}
    for own in sweep.levels[1:]:
        folder = runs / f"flooding-{own['level']}-seed42"
        choosing, judged = survivors(folder / "choosing"), survivors(folder)
        assert (len(choosing), len(judged), choosing.keys() & judged.keys()) == (8, 14, set())
        assert judged.keys() == survivors(runs / "plain-seed42").keys()
        assert own["exact"]["value"] == pytest.approx(100 * sum(judged.values()) / 14)
        assert (folder / "char-edit").exists() == (own["level"] == sweep.best)
        scores[own["level"]] = sum(choosing.values())
    assert sweep.levels[-1]["warnings"]  # at this level it learns nothing
    assert scores[sweep.best] == max(scores[0.02], scores[0.3])
    best = f"Flooding at {sweep.best}"
    assert list(verdict.figures) == ["Plain training", best, "Training on edits"]
    alone = train(level=0.3, group_by_length=True, **training)
    assert_same_run(runs / "flooding-0.3-seed42/model", alone.output)

    stored = json.loads(verdict.page.with_suffix(".json").read_text())
    assert (stored["sweep"]["best"], stored["sweep"]["levels"]) == (sweep.best, sweep.levels)
    assert verdict.page.with_name("sweep.png").read_bytes().startswith(b"\x89PNG")
    assert "data:image/png" in verdict.page.read_text()
    exact = draw_sweep(sweep, {}).axes[0]
    assert list(exact.lines[0].get_ydata()) == [own["exact"]["value"] for own in sweep.levels[1:]]
    shade = exact.patches[0]
    assert [(shade.get_x(), shade.get_x() + shade.get_width())] == [pytest.approx(*sweep.ranges)]


def test_auto_spreads_over_the_range_resumes_and_takes_more_later(training):
    given = {"attacks": "one-typo", **training}
    with at_call(Learner, "step", STEPS + 5, die), pytest.raises(Killed):
        compare(levels="auto", **given)
    with at_call(Learner, "step", 4 * STEPS + 1, die):  # the plain run took the readings
        sweep = compare(levels="auto", **given).sweep
    search = find_level(group_by_length=True, **training).search
    assert sweep.ranges == [(search.low, search.high)]
    levels = [own["level"] for own in sweep.levels[1:]]
    middles = numpy.geomspace(search.low, search.high, 9)[1::2]
    assert levels == pytest.approx(middles, rel=0.05)
    with at_call(Learner, "step", STEPS + 1, die):
        more = compare(levels=0.4, **given).sweep
    assert [own["level"] for own in more.levels] == [0, *levels, 0.4]
    assert more.levels[:-1] == sweep.levels
    with at_call(Learner, "step", 2 * STEPS + 1, die):
        both = compare(levels=0.4, seeds=[42, 1], **given).sweep
    assert [(own["level"], len(own["exact_by_seed"])) for own in both.levels] == [(0, 2), (0.4, 2)]
    assert len(both.ranges) == 2


def test_no_gain_from_one_level_leads_to_a_sweep_beside_edits(training, floodingx):
    verdict = compare(attacks="one-typo", level=0.01, **training)
    assert verdict.comparisons[0].outcome == "not shown"
    assert "--levels auto --edits 0.25" in verdict.next_command
    assert "did best on 8 examples" in floodingx(*shlex.split(verdict.next_command)[1:])
    stored = json.loads(verdict.page.with_suffix(".json").read_text())
    assert {"Training on edits", "Flooding"} < stored["figures"].keys()
    assert stored["sweep"]["searches"][0]["low"] > 0  # although the plain run took no readings


def test_overwrite_trains_each_model_once(training):
    with at_call(Learner, "step", 5 * STEPS + 1, die):
        assert compare(levels="auto", attacks="one-typo", overwrite=True, **training).sweep


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"levels": [0.1, -1]}, "levels must be numbers above 0, or auto, not '-1'"),
        ({"levels": 0.1, "attacks": "char-edit"}, "add one-typo"),
        (
            {"levels": "auto", "learning_rate": 1e-7, "epochs": 3},
            "no range. .* The run has not",
        ),
        ({"levels": 0.1, "models": ["a", "b"]}, "is for training"),
    ],
)
def test_bad_input_is_named(training, options, changes, message):
    with pytest.raises(ValueError, match=message):
        compare(**options | training | {"attacks": "one-typo"} | changes)
