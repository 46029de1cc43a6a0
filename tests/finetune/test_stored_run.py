"""What a run's folder knows of its rows, and what it keeps to itself."""

import json
import shutil
from pathlib import Path

import pandas
import pytest
from safetensors.torch import save_file

from floodingx_ext import _edits
from floodingx_ext.data import DataSource, load_splits, text_key
from floodingx_ext.finetune import find_level, train
from floodingx_ext.finetune._train import StoredRun, base_model_of, source_of
from floodingx_ext.finetune._train.learner import Learner
from floodingx_ext.robustness._table.command import TABLE, table_plans
from floodingx_ext.robustness._verdict.compare import COMPARE
from floodingx_ext.robustness._verdict.models import to_train, training_plan
from tests.finetune.helpers import as_of_an_earlier_release, make_rows, weights, write_rows
from tests.finetune.test_resume import Killed, at_call, die
from tests.reference import ROOT


@pytest.fixture
def quick(small_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "rows.csv")
    return {"model": small_model, "batch_size": 8, "epochs": 1, "device": "cpu"}


def stopped(command, *arguments, step=3, **options):
    with at_call(Learner, "step", step, die), pytest.raises(Killed):
        command(*arguments, checkpoint_every=1, **options)


def keys_of(examples):
    return set(map(text_key, examples.texts))


def trained_on(file, **options):
    return keys_of(load_splits(DataSource(file=Path(file), **options)).train)


def triple(path):
    header, *lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join([header, *lines * 3]))


def test_the_trained_rows_are_known_without_the_data_and_through_a_base_model(quick, tmp_path):
    frame = pandas.DataFrame(make_rows(40), columns=["text", "label"])
    base = train(frame, method="plain", output="base", **quick)
    known = trained_on("rows.csv")
    assert StoredRun(base.output).trained_keys() == known
    with pytest.raises(ValueError, match="rows in memory"):
        StoredRun(base.output).validation_rows()

    given = quick | {"model": "base", "method": "plain", "output": "next"}
    split = {"split_seed": 1, "validation_share": 0.5}
    result = train("rows.csv", **split, **given)
    assert 0 < len(result.validation) <= 4
    assert not keys_of(result.validation) & known
    shutil.rmtree("base")
    assert train("rows.csv", **split, **given).validation == result.validation
    assert StoredRun(result.output).validation_rows().texts == result.validation.texts
    known |= trained_on("rows.csv", **split)
    (tmp_path / "rows.csv").unlink()
    assert StoredRun(result.output).trained_keys() == known
    assert StoredRun(Path("some/hub-model")).trained_keys() == set()


def test_an_older_folder_knows_its_rows_while_their_file_is_unchanged(quick, tmp_path):
    run = StoredRun(ROOT / "tests/stored/run-1-finished")
    write_rows(tmp_path / "rows.csv", 80)
    assert run.trained_keys() == trained_on("rows.csv", split_version=1)
    assert len(run.validation_rows()) == 8
    shutil.copytree(run.path, "model")  # which it names as its own base model
    assert StoredRun(Path("model")).trained_keys() == run.trained_keys()
    write_rows(tmp_path / "rows.csv", 80, seed=1)
    assert run.trained_keys() == set()
    with pytest.raises(ValueError, match="has changed since"):
        run.validation_rows()


def test_an_older_folder_needs_no_validation_file_to_know_its_rows(quick, tmp_path):
    held = write_rows(tmp_path / "held.csv", 10, seed=3)
    run = StoredRun(train("rows.csv", validation=held, method="plain", **quick).output)
    known = run.trained_keys()
    as_of_an_earlier_release(run.path)
    held.unlink()
    assert run.trained_keys() == known


@pytest.mark.parametrize("command", [train, find_level])
def test_a_run_keeps_the_split_that_it_was_begun_with(quick, tmp_path, command, capsys):
    triple(tmp_path / "rows.csv")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DataSource, "split_version", 1)
        stopped(command, "rows.csv", output="out", **quick)
    as_of_an_earlier_release(tmp_path / "out")
    assert len(command("rows.csv", output="out", **quick).validation) == 12
    assert "Resuming after step 2" in capsys.readouterr().err
    assert len(StoredRun(Path("out")).validation_rows()) == 12
    assert len(command("rows.csv", output="out", overwrite=True, **quick).validation) == 4


def test_no_new_model_takes_the_split_of_an_older_folder(quick, tmp_path):
    triple(tmp_path / "rows.csv")
    file, output = Path("rows.csv"), Path("out")
    quick |= {"group_by_length": True}
    folder = output / "rows.csv/label-smoothing-seed42/model"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DataSource, "split_version", 1)
        train(file, method="label-smoothing", output=folder, **quick)
    as_of_an_earlier_release(folder)
    plan = training_plan(DataSource(file=file), COMPARE.parse(quick), output, False)
    assert {len(own.targets.examples) for own in to_train(plan)} == {4}
    (plan,) = table_plans(TABLE.parse({"seeds": [7]}), output, file)
    assert len(plan.models()[0].targets.examples) == 4
    assert len(StoredRun(folder).validation_rows()) == 12


def test_a_table_attacks_no_test_row_that_is_trained_on(quick, tmp_path):
    (tmp_path / "imdb").mkdir()
    write_rows(tmp_path / "imdb/train.csv", 20)
    triple(write_rows(tmp_path / "imdb/test.csv", 30))
    (plan,) = table_plans(TABLE.parse({"datasets": "imdb", "data_dir": tmp_path}), Path("out"))
    assert len(plan.models()[0].targets.examples) == 10


def test_only_a_finished_run_on_other_edits_opens(quick, tmp_path, monkeypatch):
    given = {"method": "plain", "edits": 0.5, "edit_kind": "typos", **quick}
    train("rows.csv", output="finished", **given)
    stopped(train, "rows.csv", output="unfinished", **given)
    stopped(train, "rows.csv", output="unedited", **quick)
    for name in ("finished", "unfinished", "unedited"):
        as_of_an_earlier_release(tmp_path / name)
    monkeypatch.setattr(_edits, "VERSION", 7)
    train("rows.csv", output="finished", **given)
    train("rows.csv", output="unedited", **quick)
    with pytest.raises(ValueError, match=r"version 1 of the edits.*--overwrite"):
        train("rows.csv", output="unfinished", **given)
    result = train("rows.csv", output="unfinished", overwrite=True, **given)
    assert StoredRun(result.output).description()["edit_set"] == 7


def test_the_folder_holds_no_path_but_finds_its_files_from_anywhere(
    quick, tmp_path, monkeypatch, capsys
):
    def files_with_a_path():
        files = [path for path in output.rglob("*") if path.is_file()]
        words = (b"private", tmp_path.name.encode())
        return [path.name for path in files if any(w in path.read_bytes() for w in words)]

    home, output = tmp_path / "private", tmp_path / "out"
    base = shutil.copytree(quick["model"], home / "base")
    for name in ("config.json", "tokenizer_config.json"):  # as older libraries saved them
        paths = ["_name_or_path"] if name == "config.json" else ["name_or_path", "merges_file"]
        stored = json.loads((base / name).read_text()) | dict.fromkeys(paths, str(home))
        (base / name).write_text(json.dumps(stored))
    rows, held = write_rows(home / "rows.csv"), write_rows(home / "held.csv", 10, seed=3)
    given = quick | {"method": "flooding-x-two-runs", "probe_every": 2, "probe_batches": 2}
    given |= {"edits": 0.2, "edit_kind": "typos", "wordnet": home, "output": output}
    stopped(train, rows, validation=held, step=8, **given | {"model": "private/base"})
    assert (output / "checkpoint.pt").exists()
    assert files_with_a_path() == []

    monkeypatch.chdir(base)
    other = shutil.copytree(base, tmp_path / "other/base")
    with pytest.raises(ValueError, match="its --model is base"):
        train(rows, validation=held, **given | {"model": other})
    result = train("../rows.csv", validation=held, **given | {"model": "."})
    assert "Resuming" in capsys.readouterr().err
    assert files_with_a_path() == []
    run = StoredRun(output)
    assert run.validation_rows().texts == result.validation.texts
    assert base_model_of(run.description()) == str(base)
    assert source_of(run.description()).file == rows

    monkeypatch.chdir(home.rename(tmp_path / "elsewhere"))
    assert run.validation_rows().texts == result.validation.texts
    monkeypatch.chdir(tmp_path)
    assert base_model_of(run.description()) is None
    with pytest.raises(ValueError, match=r"cannot be read.*Pass --file"):
        run.validation_rows()


def test_a_shared_folder_confirms_no_training_text(quick, tmp_path):
    run = StoredRun(train("rows.csv", method="flooding-x-two-runs", **quick).output)
    keys = run.description()["trained_on"]["own"].encode()
    assert keys in run.private_file.read_bytes()
    assert run.path.resolve() not in run.private_file.parents
    files = [path for path in run.path.rglob("*") if path.is_file()]
    assert [path for path in files if keys[:24] in path.read_bytes()] == []
    assert [path for path in files if "private" in path.name] == []


def test_the_private_file_of_other_rows_is_ignored(quick, tmp_path):
    run = StoredRun(train("rows.csv", method="plain", output="one", **quick).output)
    other = train(write_rows(tmp_path / "b.csv", seed=5), method="plain", output="two", **quick)
    StoredRun(other.output).private_file.replace(run.private_file)
    assert run.trained_keys() == trained_on("rows.csv")


@pytest.mark.parametrize("fault", ["_orig_mod.", "module.", "vocab_size", "num_hidden_layers"])
def test_no_run_starts_from_random_weights(quick, tmp_path, fault):
    base = shutil.copytree(quick["model"], tmp_path / "base")
    if fault.endswith("."):
        renamed = {fault + name: weight for name, weight in weights(base).items()}
        save_file(renamed, base / "model.safetensors", {"format": "pt"})
    else:
        config = json.loads((base / "config.json").read_text())
        (base / "config.json").write_text(json.dumps(config | {fault: config[fault] + 1}))
    with pytest.raises(ValueError, match=r"word_embeddings|layer\.1|embeddings\.LayerNorm"):
        train("rows.csv", method="plain", **quick | {"model": base})


def test_the_folder_of_a_named_data_set_holds_no_path(quick, tmp_path):
    (data := tmp_path / "private/sets/sst2").mkdir(parents=True)
    write_rows(data / "train.csv")
    write_rows(data / "dev.csv", 10, seed=3)
    result = train(dataset="sst2", data_dir=data.parent, method="plain", **quick)
    assert "private" not in (result.output / "settings.json").read_text()
    assert StoredRun(result.output).validation_rows().texts == result.validation.texts
