import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from floodingx_ext import LevelSearch

# Observed on SST-2, by epoch.
LOSSES = [0.70, 0.54, 0.26, 0.12, 0.052, 0.018, 0.003]
BASE_VALIDATION = [0.64, 0.44, 0.42, 0.50, 0.78, 0.67, 0.76]
BASE_TRACKED = [-0.79, -0.71, -0.20, -0.08, 0.06, 0.26, 0.41]
BASE_PROBED = [-0.88, -0.10, 0.22, -0.02, -0.05, 0.39, 0.59]
SMALL_VALIDATION = [0.63, 0.53, 0.50, 0.52, 0.54, 0.58, 0.60]
SMALL_PROBED = [-0.95, -0.92, -0.89, -0.86, -0.84, -0.80, -0.77]


def searched(values, validation=(), error=None, losses=LOSSES, threshold=0, **options):
    search = LevelSearch(threshold=threshold, **options)
    for step, value in enumerate(values):
        held_out = validation[step] if validation else None
        search.update(step + 1, losses[step], value, standard_error=error, validation_loss=held_out)
    return search


@pytest.mark.parametrize(
    ("values", "low", "high"), [(BASE_TRACKED, 0.052, 0.12), (BASE_PROBED, 0.018, 0.052)]
)
def test_the_lasting_turn_bounds_the_level(values, low, high):
    result = searched(values, BASE_VALIDATION).result()
    assert (result.source, result.low, result.high) == ("accordance", low, high)
    assert result.level == pytest.approx(math.sqrt(low * high))
    assert [reading.accordance for reading in result.history] == values


@pytest.mark.parametrize("readings", range(7))
def test_it_never_acts_on_one_reading(readings):
    assert searched(BASE_PROBED[:readings]).result().level is None


@pytest.mark.parametrize(
    ("values", "options", "cause"),
    [
        (SMALL_PROBED, {}, "never turned positive, and was last -0.77"),
        ([0.1, 0.2, 0.3], {}, "never negative"),
        ([-0.5, 0.1, 0.2, -0.1], {}, "did not stay"),
        (BASE_PROBED, {"patience": 3}, "only 2 of the 3 readings"),
        ([-0.5, 0.02, 0.03], {"error": 0.02}, "within two standard errors"),
    ],
)
def test_without_a_turn_it_says_why(values, options, cause):
    result = searched(values, **options).result()
    assert (result.source, result.level, result.low, result.high) == (None,) * 4
    assert cause in str(result)


def test_more_readings_make_a_weak_turn_count():
    assert searched([-0.5, 0.02, 0.03, 0.03], error=0.02).result().source == "accordance"


def test_validation_loss_gives_no_level():
    for threshold in (None, 0, -0.25):
        assert searched(SMALL_PROBED, SMALL_VALIDATION, threshold=threshold).result().level is None


def test_a_loss_that_rose_over_the_turn_still_gives_a_range():
    result = searched([-0.1, 0.1, 0.2], losses=[0.1, 0.4, 0.1]).result()
    assert (result.low, result.high) == (0.1, 0.4)


def test_the_state_survives_json():
    search, resumed = searched(BASE_PROBED, BASE_VALIDATION, error=0.01), LevelSearch()
    search.update(
        8, torch.tensor(0.5, requires_grad=True), torch.tensor(0.25), standard_error=math.nan
    )
    resumed.load_state_dict(json.loads(json.dumps(search.state_dict(), allow_nan=False)))
    assert resumed.result() == search.result()


@pytest.mark.parametrize(
    ("reading", "error", "message"),
    [
        ((1, 0.5, 0.1), ValueError, "step is 1, but must rise"),
        ((2.5, 0.5, 0.1), TypeError, "step must be an int"),
        ((2, math.nan, 0.1), ValueError, "loss must be finite"),
        ((2, 0.5, 1.5), ValueError, r"accordance must be finite and in \[-1, 1\]"),
        ((2, "0.5", 0.1), TypeError, "loss must be one number"),
    ],
)
def test_bad_readings(reading, error, message):
    with pytest.raises(error, match=message):
        searched([-0.5]).update(*reading)


def test_a_patience_of_one_is_refused():
    with pytest.raises(ValueError, match="patience must be at least 2"):
        LevelSearch(patience=1)


def test_a_threshold_takes_the_place_of_zero():
    readings = [(1, 0.9, -0.8), (2, 0.4, -0.3), (3, 0.1, -0.2), (4, 0.05, -0.1)]
    results = []
    for threshold, error in ((0, 0.01), (-0.25, 0.01), (-0.25, 0.08), (-0.9, 0.01)):
        search = LevelSearch(threshold=threshold)
        for reading in readings:
            search.update(*reading, standard_error=error)
        results.append(search.result())
    assert [result.level for result in results] == [None, pytest.approx(0.2), None, None]
    assert "within two standard errors of -0.25" in results[2].explanation
    assert "never below -0.9" in results[3].explanation
    with pytest.raises(ValueError, match="threshold must be"):
        LevelSearch(threshold=2)


# The training loss, accordance and its standard error of BERT-base on SST-2, from its second epoch.
BERT_BASE = [
    (0.2124, -0.330, 0.041),
    (0.1734, -0.428, 0.021),
    (0.0870, -0.100, 0.081),
    (0.0707, -0.262, 0.040),
    (0.0723, -0.197, 0.031),
    (0.0705, -0.279, 0.029),
    (0.0248, 0.131, 0.089),
    (0.0280, 0.041, 0.099),
    (0.0341, 0.079, 0.083),
    (0.0295, 0.032, 0.081),
]


def turn(readings, guessing=0.693, **options):
    search = LevelSearch(**options)
    for step, (loss, value, error) in enumerate(readings):
        search.update(step, loss, value, standard_error=error, guessing_loss=guessing)
    return search.result()


def test_the_turn_of_bert_base_is_found_where_it_reaches_zero():
    result = turn(BERT_BASE, patience=3)
    assert (result.source, result.level) == ("accordance", pytest.approx((0.0705 * 0.0248) ** 0.5))
    assert turn(BERT_BASE, patience=3, threshold=0).level is None
    assert turn([*BERT_BASE, (0.02, -0.05, 0.08)], patience=3).level == result.level
    assert turn([*BERT_BASE, (0.02, -0.5, 0.08)], patience=3).level is None


@pytest.mark.parametrize(
    ("losses", "guessing"),
    [
        ([2.3, 0.6, 0.4, 0.3, 0.2], math.log(10)),
        ([4.3, 1.2, 0.9, 0.2, 0.1], math.log(77)),
        ([0.6, 0.3, 0.21, 0.2, 0.2], math.log(2)),  # the floor of label smoothing
        ([0.12, 0.09, 0.07, 0.05, 0.04], 0.12),  # one class is rare
    ],
)
def test_a_turn_at_a_high_loss_gives_no_level(losses, guessing):
    values = [-0.9, -0.05, 0.1, 0.2, 0.2]
    result = turn(zip(losses, values, [None] * 5, strict=True), guessing)
    assert (result.source, result.level, result.is_settled) == (None, None, False)
    assert str(result).startswith("No flood level")
    assert "can cost accuracy" in result.explanation


def test_a_shallow_floor_allows_only_a_low_level():
    losses = [0.6, 0.06, 0.04, 0.03, 0.02]
    for floor, level in ((-0.9, pytest.approx((0.06 * 0.04) ** 0.5)), (-0.1, None)):
        values = [floor, -0.01, 0.02, 0.03, 0.03]
        assert turn(zip(losses, values, [None] * 5, strict=True), 2.3).level == level


def test_a_run_without_a_turn_has_a_range_that_names_its_ends_but_no_level():
    result = searched(SMALL_PROBED, threshold=None).result()
    assert (result.source, result.level, result.low, result.high) == (None, None, 0.003, 0.052)
    assert "0.003 (the lowest loss) to 0.052 (set by accordance)" in str(result)


def rise(values, **options):
    return searched(values, threshold="rise", **options).result()


@pytest.mark.parametrize(
    ("values", "source", "low", "high", "has_turned"),
    [
        (BASE_TRACKED, "accordance", 0.052, 0.35, True),  # 0.35 is half of the first loss
        (BASE_PROBED, "accordance", 0.018, 0.35, True),  # the turn that lasts
        ([-0.9, -0.9, -0.85, -0.6, -0.5, -0.4, -0.3], "accordance", 0.003, 0.26, False),
        ([-0.9, -0.5, -0.9, -0.9, -0.5, -0.4, -0.3], "accordance", 0.003, 0.12, False),
        ([-0.9, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7], "training loss", 0.26, 0.35, True),
        (SMALL_PROBED, "accordance", 0.003, 0.052, False),
        ([-0.95] * 5 + [-0.9] * 2, "training loss", 0.003, 0.35, False),
        ([0.1] * 7, "training loss", 0.003, 0.35, False),
    ],
)
def test_the_range_spans_the_rise_of_a_run_that_fits(values, source, low, high, has_turned):
    result = rise(values)
    assert (result.source, result.low, result.high) == (source, low, high)
    assert (result.level, result.has_turned) == (pytest.approx(math.sqrt(low * high)), has_turned)


@pytest.mark.parametrize(
    ("losses", "guessing"),
    [
        ([0.7, 0.69, 0.69, 0.68, 0.66], None),
        ([0.7, 0.5, 0.3, 0.69, 0.69], None),  # it has diverged
        ([6.0, 1.5, 0.8, 0.7, 0.69], math.log(2)),  # a bad start
        ([0.7, 0.3, 0.21, 0.2, 0.19], 0.2),  # it has only learned that one class is rare
    ],
)
def test_a_run_that_has_not_learned_gets_no_level(losses, guessing):
    search = LevelSearch()
    for step, (loss, value) in enumerate(zip(losses, [-0.9, -0.5, 0.1, 0.3, 0.4], strict=True)):
        search.update(step, loss, value, validation_loss=0.7 + step, guessing_loss=guessing)
    assert (search.result().level, search.result().is_settled) == (None, False)
    assert "has not learned" in str(search.result())


def test_a_rise_must_stand_out_from_its_errors_and_last():
    values, losses = [-0.9, -0.9, -0.6, -0.6], [0.7, 0.5, 0.3, 0.2]
    assert rise(values, losses=losses, error=0.1).low == 0.2
    assert "not clearly left its floor" in str(rise(values, losses=losses, error=0.11))
    assert rise(values, losses=losses, patience=3).source is None


@given(st.lists(st.tuples(st.floats(0, 5), st.floats(-1, 1)), max_size=12), st.floats(0.01, 3))
def test_no_range_or_level_comes_near_the_loss_of_guessing(readings, guessing):
    search = LevelSearch()
    for step, (loss, value) in enumerate(readings):
        search.update(step, loss, value, guessing_loss=guessing)
    if (result := search.result()).low is not None:
        assert result.low <= result.high <= guessing / 2
    if result.level is not None:
        assert result.level <= min(guessing / 2, 0.1)
        assert any(value > 0 for _, value in readings)


def test_a_stored_search_keeps_its_rule():
    for threshold, high in ((None, 0.12), ("rise", 0.35), (0, 0.12), (-0.25, None)):
        search, resumed = searched(BASE_TRACKED, threshold=threshold), LevelSearch()
        resumed.load_state_dict(search.state_dict())
        assert resumed.result() == search.result()
        assert high is None or resumed.result().level == pytest.approx(math.sqrt(0.052 * high))


@pytest.mark.parametrize(
    ("stored", "threshold"), [({}, 0), ({"threshold": None}, "rise"), ({"threshold": -0.25}, -0.25)]
)
def test_a_search_of_an_earlier_release_keeps_its_rule(stored, threshold):
    search, resumed = searched(BASE_TRACKED, threshold=threshold), LevelSearch()
    older = search.state_dict() | stored
    del older["rule"]
    resumed.load_state_dict(older)
    assert resumed.result() == search.result()
