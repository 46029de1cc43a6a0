"""Flooding over a run, with a fixed level and with "auto"."""

import json
import math

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from floodingx_ext import Flooding, Probe, flood
from floodingx_ext._flooding import prober
from tests.models import loss_of, make_batch, make_model
from tests.reference import ROOT


def script_probes(monkeypatch, values):
    readings = iter(values)
    probe = lambda *_, **__: Probe(next(readings), 0.01, 1.0, 8, 0)  # noqa: E731
    monkeypatch.setattr(prober, "probe_accordance", probe)


def auto_flooding(model=None, **options):
    model = model or make_model()
    options = {"batches": [make_batch([0, 1])] * 8, "loss_fn": loss_of(model), **options}
    return Flooding(model, "auto", **options)


class Stream(IterableDataset):
    def __iter__(self):
        yield make_batch([0, 1])


LOSSES = [0.9, 0.7, 0.5, 0.3, 0.15, 0.05, 0.04, 0.03, 0.02, 0.01, 0.3, 0.1]


def test_auto_floods_from_the_moment_that_the_turn_has_lasted(monkeypatch):
    script_probes(monkeypatch, [-0.8, -0.2, 0.1, 0.3, 0.4])  # and no probe after that
    flooding = auto_flooding(threshold=0)
    flooded = [flooding(torch.tensor(loss)).item() for loss in LOSSES]
    level = math.sqrt(0.4 * 0.1)  # the mean losses before the second and the third probe
    assert flooding.level == pytest.approx(level)
    assert flooded == pytest.approx([*LOSSES[:9], 2 * level - 0.01, 0.3, 2 * level - 0.1])
    expected = {"raw_loss": sum(LOSSES), "flooded_loss": sum(flooded), "reversed_share": 2}
    expected = {name: total / 12 for name, total in expected.items()}
    assert flooding.metrics() == pytest.approx(
        {**expected, "flood_level": level, "accordance": 0.4}
    )


def test_auto_stays_plain_if_accordance_never_turns(monkeypatch):
    script_probes(monkeypatch, [-0.9, -0.7, -0.6, -0.5, -0.4, -0.3])
    flooding = auto_flooding(probe_every=1)
    for loss in torch.tensor([0.9, 0.5, 0.2, 0.1, 0.08, 0.01]):
        assert flooding(loss) == loss
    assert flooding.level is None
    assert str(flooding.search.result()).startswith("No flood level. Accordance never turned")


def test_the_rise_floods_although_accordance_never_turns(monkeypatch):
    script_probes(monkeypatch, [-0.9, -0.7, -0.6, -0.5, -0.4])
    flooding, levels = auto_flooding(probe_every=1, threshold="rise"), []
    for loss in (0.9, 0.5, 0.2, 0.1, 0.08, 0.01):
        flooding(torch.tensor(loss))
        levels.append(flooding.level)
    # Two equal classes are guessed at ln 2, and 0.08 is the first loss below an eighth of that.
    assert levels == [None] * 4 + [pytest.approx(math.sqrt(0.08 * math.log(2) / 2))] * 2


@pytest.mark.parametrize(("first", "guessing"), [(0.6, 0.6), (5, math.log(2)), (0.1, 0.1)])
def test_the_loss_of_guessing_outlasts_a_long_first_interval(monkeypatch, first, guessing):
    script_probes(monkeypatch, [-0.9])
    flooding, resumed = auto_flooding(probe_every=20), auto_flooding(probe_every=20)
    flooding(torch.tensor(float(first)))
    resumed.load_state_dict(flooding.state_dict())
    for _ in range(19):
        resumed(torch.tensor(0.05))
    assert resumed.search.result().history[0].guessing_loss == pytest.approx(guessing)


@pytest.mark.parametrize("stop", [3, 7, 11])
def test_a_resumed_run_finds_the_same_level(monkeypatch, stop):
    script_probes(monkeypatch, [-0.8, -0.2, 0.1, 0.3, 0.4])
    first, resumed = auto_flooding(threshold=0), auto_flooding()
    for loss in LOSSES[:stop]:
        first(torch.tensor(loss))
    resumed.load_state_dict(json.loads(json.dumps(first.state_dict())))
    for loss in LOSSES[stop:]:
        resumed(torch.tensor(loss))
    assert resumed.level == pytest.approx(0.2)
    assert resumed.metrics()["reversed_share"] == 2 / 12


@pytest.mark.parametrize("level", ["auto", 0.0, 0.3])
def test_metrics_give_each_reading_once_also_across_a_checkpoint(monkeypatch, level):
    script_probes(monkeypatch, [-0.8, -0.6, -0.4])
    model, found = make_model(), []
    options = {"loss_fn": loss_of(model), "batches": [make_batch([0, 1])] * 8, "probe_every": 2}
    flooding = Flooding(model, level, **options)
    for loss in LOSSES[:6]:
        flooding(torch.tensor(loss))
        state, flooding = flooding.state_dict(), Flooding(model, level, **options)
        flooding.load_state_dict(json.loads(json.dumps(state)))
        found.append(flooding.metrics().get("accordance"))
    assert found == [None, -0.8, None, -0.6, None, -0.4]


def test_a_fixed_level_is_probed_for_the_whole_run_and_stays(monkeypatch):
    script_probes(monkeypatch, [-0.8, -0.2, 0.1, 0.3, 0.4, 0.5])
    model = make_model()
    flooding = Flooding(model, 0.0, loss_fn=loss_of(model), batches=[make_batch([0, 1])] * 8)
    assert [flooding(torch.tensor(loss)).item() for loss in LOSSES] == pytest.approx(LOSSES)
    assert (flooding.level, flooding.metrics()["accordance"]) == (0, 0.5)
    assert flooding.search.result().low == pytest.approx(0.1)
    assert flooding.state_dict()["found_level"] is None


@pytest.mark.parametrize(
    "option",
    [
        {"loss_fn": sum},
        {"batches": []},
        {"probe_every": 2},
        {"probe_batches": 2},
        {"patience": 2},
        {"threshold": -0.5},
        {"parameters": "0"},
        {"labels": 0},
    ],
)
def test_an_option_of_the_probe_is_refused_where_nothing_probes(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} is for the probe"):
        Flooding(make_model(), 0.1, **option)


def test_a_stored_state_of_format_1_opens():
    flooding = auto_flooding()
    flooding.load_state_dict(json.loads((ROOT / "tests/stored/flooding-1.json").read_text()))
    assert flooding.level == flooding.search.result().level == 0.25


def train(level_or_auto, steps=40):
    model = make_model(dropout=0.2)
    loader = DataLoader(TensorDataset(*make_batch([0, 1, 2] * 16)), 6, shuffle=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    flooding = level_or_auto(model, loader)
    for _ in range(steps // len(loader)):
        for batch in loader:
            optimizer.zero_grad()
            flooding(loss_of(model)(batch)).backward()
            optimizer.step()
    return model.state_dict(), flooding


def test_probing_changes_no_bit_of_the_run():
    plain, _ = train(lambda *_: lambda loss: loss)
    probed, flooding = train(
        lambda model, loader: Flooding(model, "auto", loss_fn=loss_of(model), batches=loader)
    )
    assert len(flooding.search.result().history) == 20
    assert flooding.level is None
    assert flooding.metrics()["accordance"] < 0
    torch.testing.assert_close(probed, plain, rtol=0, atol=0)


def test_probes_that_would_outweigh_the_training_draw_a_warning(recwarn):
    auto_flooding(batches=[make_batch([0, 1])] * 32)
    auto_flooding(probe_every=2)
    assert not recwarn
    with pytest.warns(UserWarning, match="a probe of 8 batches follows every 2 of training"):
        auto_flooding(batches=[make_batch([0, 1])] * 10)


def test_a_fixed_level_equals_flood():
    plain, _ = train(lambda *_: lambda loss: flood(loss, 1.0))
    flooded, flooding = train(lambda model, _: Flooding(model, 1.0))
    assert 0 < flooding.metrics()["reversed_share"] < 1
    torch.testing.assert_close(flooded, plain, rtol=0, atol=0)


def test_a_failed_probe_and_a_nan_loss_do_not_end_the_run():
    model = make_model()
    flooding = auto_flooding(model, loss_fn=lambda batch: loss_of(model)(batch) * math.inf)
    assert flooding(torch.tensor(math.nan)).isnan()
    with pytest.warns(UserWarning, match="probe at step 2 gave no reading"):
        flooding(torch.tensor(0.5))
    assert flooding.metrics() == {"raw_loss": 0.5, "flooded_loss": 0.5, "reversed_share": 0}


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Flooding(make_model(), "Auto"), ValueError, 'a number or "auto"'),
        (lambda: Flooding(make_model(), "auto"), ValueError, "needs loss_fn and batches"),
        (lambda: Flooding(0.1, make_model()), TypeError, "model must be a torch.nn.Module"),
        (lambda: auto_flooding(batches=iter([]), probe_every=5), TypeError, "is an iterator"),
        (lambda: auto_flooding(batches=[make_batch([0])] * 9), ValueError, "Shuffle the rows"),
        (lambda: auto_flooding(batches=DataLoader(Stream())), ValueError, "no length"),
        (lambda: auto_flooding(loss_fn=lambda batch: batch["x"]), TypeError, "tuple indices"),
        (lambda: auto_flooding(loss_fn=lambda batch: batch[0].sum()), ValueError, "not depend"),
        (lambda: auto_flooding(probe_every=0), ValueError, "probe_every must be at least 1"),
        (lambda: Flooding(make_model(), 0.1).reverse_gradients(0.5), ValueError, "after backward"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
