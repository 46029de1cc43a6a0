"""Two-run Flooding-X, batches of like length, and training from Python."""

import itertools
import json
import math
import shlex
import shutil

import datasets
import pandas
import pytest
import torch

from floodingx_ext import LevelResult, Probe
from floodingx_ext._flooding import prober
from floodingx_ext.data import text_key
from floodingx_ext.finetune import find_level, train
from floodingx_ext.finetune._train import StoredRun
from floodingx_ext.finetune._train.learner import Learner
from floodingx_ext.finetune._train.level import level_in
from floodingx_ext.finetune._train.methods import METHODS
from floodingx_ext.finetune._train.schedule import Schedule
from tests.finetune.helpers import (
    as_of_an_earlier_release,
    assert_same_run,
    job_for,
    log_of,
    make_rows,
    make_settings,
    result_of,
    weights,
    write_rows,
)
from tests.finetune.test_resume import Killed, at_call, die

TWO_RUNS = {"method": "flooding-x-two-runs", "probe_every": 6, "probe_batches": 4, "rule": "rise"}


@pytest.fixture
def quick(small_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "rows.csv", 72)
    return {"model": small_model, "batch_size": 8, "learning_rate": 0.01, "device": "cpu"}


def test_the_search_stops_at_the_turn_and_the_second_run_floods_from_the_start(quick, tmp_path):
    result = train("rows.csv", **TWO_RUNS, **quick)
    full = find_level("rows.csv", probe_every=6, probe_batches=4, rule="rise", **quick)
    taken = result.search.history
    assert 2 < len(taken) < len(full.search.history)
    assert taken == full.search.history[: len(taken)]  # so on the same learning rates
    assert result.flood_level == full.search.level
    assert "Accordance turned positive" in repr(result)
    by_hand = train("rows.csv", level=result.flood_level, **quick)
    assert_same_run(result.output, by_hand.output)
    assert result.reversed_steps > 0
    assert f"reversed {result.reversed_steps} steps." in repr(result)
    assert repr(result).endswith(f"floodingx attack {result.output}")
    assert not (result.output / "search/model.safetensors").exists()
    assert (result.output / "search.png").exists()


def test_two_runs_resume_after_a_kill_in_either_and_can_be_replaced(quick, tmp_path):
    given = {**TWO_RUNS, **quick, "checkpoint_every": 5}
    whole = train("rows.csv", output="whole", **given)
    searched = result_of(whole.output / "search")["steps"]
    for steps in (8, searched + 4):
        with at_call(Learner, "step", steps, die), pytest.raises(Killed):
            train("rows.csv", output="broken", **given)
    assert (tmp_path / "broken/checkpoint.pt").exists()
    train("rows.csv", output="broken", **given)
    assert_same_run(tmp_path / "broken", whole.output)
    with at_call(Learner, "step", 1, die), pytest.raises(Killed):
        train("rows.csv", output="broken", overwrite=True, seed=1, **given)
    replaced = train("rows.csv", output="broken", seed=1, **given)
    assert_same_run(replaced.output, train("rows.csv", output="new", seed=1, **given).output)


def scripted_accordance(monkeypatch, values):
    readings = itertools.chain(values, itertools.repeat(values[-1]))
    probe = lambda *_, **__: Probe(next(readings), 0.01, 1.0, 8, 0)  # noqa: E731
    monkeypatch.setattr(prober, "probe_accordance", probe)


def test_the_default_level_is_the_loss_at_the_turn(quick, monkeypatch):
    scripted_accordance(monkeypatch, [-0.9] * 6 + [0.01])
    result = train("rows.csv", **TWO_RUNS | {"rule": None}, **quick)
    before, after = result.search.history[5:7]
    assert result.flood_level == pytest.approx(math.sqrt(before.loss * after.loss))
    assert (result.search.source, result.search.low_source) == ("accordance", "accordance")


def test_a_run_that_has_not_learned_is_not_flooded_and_is_told_to_train_longer(quick):
    result = train("rows.csv", **TWO_RUNS, epochs=4, **quick | {"learning_rate": 1e-6})
    assert (result.flood_level, result.reversed_steps) == (None, 0)
    assert "never flooded" in repr(result)
    assert "has not learned" in repr(result)
    assert "--epochs 12" in result.next_command


@pytest.mark.parametrize("rule", [None, "zero", "three-quarters"])
def test_without_a_turn_the_run_stays_plain_and_offers_the_sweep(quick, monkeypatch, rule):
    scripted_accordance(monkeypatch, [-0.9])
    result = train("rows.csv", **TWO_RUNS | {"rule": rule}, **quick)
    assert (result.flood_level, result.search.source, result.reversed_steps) == (None, None, 0)
    assert "never flooded" in repr(result)
    assert "floodingx compare" in result.next_command
    assert "--levels auto" in result.next_command
    plain = train("rows.csv", method="plain", **quick)
    torch.testing.assert_close(weights(result.output), weights(plain.output), rtol=0, atol=0)


def test_a_stored_search_keeps_its_rule(quick):
    given = {**TWO_RUNS, **quick, "checkpoint_every": 5}
    del given["rule"]
    whole = train("rows.csv", output="whole", rule="rise", **given)
    with at_call(Learner, "step", 8, die), pytest.raises(Killed):
        train("rows.csv", output="broken", rule="rise", **given)
    assert_same_run(train("rows.csv", output="broken", **given).output, whole.output)
    anew = train("rows.csv", output="broken", overwrite=True, **given)
    assert StoredRun(anew.output).description()["settings"]["rule"] == "turn"
    assert anew.flood_level != whole.flood_level


def test_edits_alone_select_plain_training_as_in_compare(quick):
    result = train("rows.csv", edits=0.25, edit_kind="typos", epochs=1, **quick)
    assert (result.method, result.output.name) == ("plain", "rows-plain+edits")


def test_an_unflooded_run_offers_the_level_of_its_own_readings(quick, floodingx, monkeypatch):
    monkeypatch.setattr(LevelResult, "is_settled", False)  # so that it does not flood by itself
    result = train("rows.csv", probe_every=6, probe_batches=4, rule="rise", **quick)
    assert result.flood_level is None
    assert "never flooded" in repr(result)
    floodingx(*shlex.split(result.next_command)[1:])
    level = float(f"{result.search.level:.3g}")
    assert (
        result_of(result.output.with_name(f"rows-flooding-x-{level:.3g}"))["flood_level"] == level
    )


def test_a_second_run_that_an_earlier_release_began_keeps_its_level(quick, tmp_path, monkeypatch):
    scripted_accordance(monkeypatch, [-0.9])
    given = {**TWO_RUNS, "rule": "zero", "epochs": 5, "checkpoint_every": 5, **quick}
    given["validation"] = write_rows(tmp_path / "held.csv", 20, seed=1)

    def with_a_fallback(*arguments):
        return level_in(*arguments) | {"level": 0.2, "source": "validation loss"}

    with pytest.MonkeyPatch.context() as patch, at_call(Learner, "step", 45 + 12, die):
        patch.setattr("floodingx_ext.finetune._train.runs.level_in", with_a_fallback)
        with pytest.raises(Killed):
            train("rows.csv", output="old", **given)
    as_of_an_earlier_release(tmp_path / "old")
    result = train("rows.csv", output="old", **given)
    assert (result.search.source, result.flood_level) == ("an earlier release", 0.2)
    assert set(map(text_key, result.validation.texts)) < StoredRun(result.output).trained_keys()


def test_label_smoothing_has_the_gradient_of_its_definition(model_without_dropout):
    job = job_for(model_without_dropout, "label-smoothing", smoothing=0.3)
    batch, model = job.classifier.encode(job.splits.train, range(8)), job.classifier.model
    logged = METHODS["label-smoothing"](job).backward(batch, 1.0)
    log_p = job.classifier.forward(batch).logits.double().log_softmax(1)
    plain = -log_p[range(8), batch["labels"]].mean()
    expected = torch.autograd.grad(0.7 * plain - 0.3 * log_p.mean(), list(model.parameters()))
    torch.testing.assert_close([p.grad for p in model.parameters()], list(expected))
    assert logged.item() == pytest.approx(plain.item())


def test_batches_of_like_length_cover_every_row_and_differ_between_epochs():
    lengths = torch.randint(1, 60, (4003,), generator=torch.Generator().manual_seed(0)).tolist()
    schedule = Schedule(make_settings("plain"), len(lengths))
    schedule.lengths, steps = lengths, schedule.steps_per_epoch
    first, second = ([schedule.rows(e * steps + s) for s in range(steps)] for e in (0, 1))
    assert sorted(row for batch in first for row in batch) == list(range(4003))
    assert [len(batch) for batch in first] == [32] * 125 + [3]
    longest = [max(lengths[row] for row in batch) for batch in first]
    assert 32 * sum(longest) < 1.06 * sum(lengths)
    assert longest[:50] != sorted(longest[:50])
    assert not {frozenset(batch) for batch in first} & {frozenset(batch) for batch in second}


def test_grouped_batches_resume_and_never_enter_a_run_that_began_without(quick, tmp_path):
    given = {"method": "plain", "epochs": 2, "checkpoint_every": 3, **quick}
    whole = train("rows.csv", output="whole", group_by_length=True, **given)
    for output, grouped in (("grouped", True), ("old", False)):
        with at_call(Learner, "step", 11, die), pytest.raises(Killed):
            train("rows.csv", output=output, group_by_length=grouped, **given)
    train("rows.csv", output="grouped", group_by_length=True, **given)
    assert_same_run(tmp_path / "grouped", whole.output)
    stored = json.loads((tmp_path / "old/settings.json").read_text())
    del stored["settings"]["group_by_length"]
    (tmp_path / "old/settings.json").write_text(json.dumps(stored))
    with pytest.raises(ValueError, match="its --group-by-length is False"):
        train("rows.csv", output="old", group_by_length=True, **given)
    assert log_of(train("rows.csv", output="old", **given).output) != log_of(whole.output)


def test_a_path_a_dataframe_and_a_dataset_give_the_same_model(quick):
    frame = pandas.DataFrame(make_rows(72), columns=["text", "label"], index=range(100, 172))
    dataset = datasets.Dataset.from_pandas(frame).class_encode_column("label")
    found = []
    for data in ("rows.csv", frame, dataset):
        result = train(data, method="plain", epochs=1, output="out", **quick)
        found.append((weights(result.output), result.validation.labels))
        shutil.rmtree(result)
    for other, labels in found[1:]:
        torch.testing.assert_close(other, found[0][0], rtol=0, atol=0)
        assert labels == found[0][1]


def test_the_next_call_for_data_in_memory_works_as_printed(quick):
    data = pandas.DataFrame(make_rows(72), columns=["text", "label"])
    search = find_level(data, output="<out>", rule="rise", **quick)
    flooded = eval(search.next_command, {"train": train, "data": data})
    assert flooded.flood_level == pytest.approx(search.search.level, rel=0.01)
    assert "&lt;out&gt;" in search._repr_html_()


@pytest.mark.parametrize(
    ("data", "options", "error", "message"),
    [
        ("rows.csv", {"epoch": 3}, TypeError, "no option 'epoch'. Did you mean epochs"),
        ("rows.csv", {"epochs": 2.5}, ValueError, "epochs must be a whole number"),
        ("rows.csv", {"method": "flood"}, ValueError, "method must be one of plain"),
        ("rows.csv", {"overwrite": "no"}, TypeError, "overwrite must be True or False"),
        ([("a", "b")], {}, TypeError, "The data is a list"),
        (datasets.DatasetDict(), {}, TypeError, "Choose one of its splits"),
        (pandas.DataFrame({"text": ["a", None], "label": [0, 1]}), {}, ValueError, "row 2"),
    ],
)
def test_bad_arguments_are_named(quick, data, options, error, message):
    with pytest.raises(error, match=message):
        train(data, **options, **quick)
