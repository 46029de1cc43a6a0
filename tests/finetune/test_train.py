"""What ``train`` and ``find-level`` compute, print and save."""

import json
import math
import re
import shlex
import shutil

import pytest
import torch
import transformers

from benchmarks import bert_base, evidence, overfitting
from floodingx_ext._flooding import draw_search
from floodingx_ext.finetune._train.classifier import Classifier
from floodingx_ext.finetune._train.learner import Learner
from floodingx_ext.finetune._train.methods import METHODS
from floodingx_ext.finetune._train.methods.flooding import default_probe_every
from floodingx_ext.finetune._train.schedule import Schedule
from floodingx_ext.finetune._train.settings import TRAINING_METHODS
from tests.finetune.helpers import (
    assert_same_run,
    job_for,
    log_of,
    make_rows,
    make_settings,
    result_of,
    weights,
    write_rows,
)
from tests.finetune.test_resume import at_call
from tests.reference import ROOT, run_python


@pytest.fixture
def quick(small_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "rows.csv", 72)
    flags = "--file rows.csv --batch-size 8 --learning-rate 0.01 --device cpu"
    return ["--model", small_model, *flags.split()]


@pytest.mark.parametrize("level", [None, 0.67])
def test_the_loop_equals_a_textbook_one(model_without_dropout, level):
    options = {"epochs": 4, "learning_rate": 0.01, "warmup": "25%", "weight_decay": 0.5}
    options |= {"clip": 0.3, "micro_batch_size": 3, "rows": 20, "level": level}
    job = job_for(model_without_dropout, "flooding" if level else "plain", **options)
    model = job_for(model_without_dropout, "plain").classifier.model
    learner = Learner(job, METHODS[job.settings.method])
    named = dict(model.named_parameters())
    exempt = {name for name in named if "bias" in name or "LayerNorm" in name}
    groups = [{"params": [named[name] for name in named.keys() - exempt], "weight_decay": 0.5}]
    groups += [{"params": [named[name] for name in exempt], "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, 0.01)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 3, 12)
    seen, losses = [], []
    for step in range(12):
        learner.step()
        seen += job.schedule.rows(step)
        loss = model(**job.classifier.encode(job.splits.train, job.schedule.rows(step))).loss
        optimizer.zero_grad()
        ((loss - level).abs() + level if level else loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())
    assert min(losses) < 0.67 < max(losses)
    assert sorted(seen[:20]) == sorted(seen[20:40]) == list(range(20))
    assert seen[:20] != seen[20:40]
    assert learner.metrics()["raw_loss"] == pytest.approx(sum(losses) / 12, abs=1e-5)
    for name, parameter in job.classifier.model.named_parameters():
        if "key.bias" not in name:  # its gradient is rounding error, which Adam amplifies
            torch.testing.assert_close(parameter, named[name], rtol=0, atol=2e-4)


@pytest.mark.parametrize(
    ("method", "precision"),
    [(method, "fp32") for method in TRAINING_METHODS]
    + [(method, half) for method in ("flooding-x", "tavat") for half in ("bf16", "fp16")],
)
def test_every_method_saves_a_model_that_has_learnt(floodingx, quick, tmp_path, method, precision):
    own = {
        "flooding": ["--level=0.1"],
        "flooding-x": ["--probe-every=20"],
        "consistency": ["--edit-kind=typos"],
    }.get(method, [])
    floodingx("train", *quick, "--method", method, *own, "--epochs=6", "--precision", precision)
    classify = transformers.pipeline("text-classification", f"runs/rows-{method}", device="cpu")
    texts, labels = zip(*make_rows(40, seed=5), strict=True)
    answers = [answer["label"] for answer in classify(list(texts))]
    assert sum(map(str.__eq__, answers, labels)) >= 36
    assert {w.dtype for w in weights(tmp_path / f"runs/rows-{method}").values()} == {torch.float32}


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("is_fast", [False, True])
def test_a_precision_that_the_processor_lacks_is_named_before_the_first_pass(
    floodingx, quick, monkeypatch, precision, is_fast
):
    def stop():
        raise ValueError("This is the first pass.")

    for half in ("bf16", "fp16"):
        monkeypatch.setattr(torch.ops.mkldnn, f"_is_mkldnn_{half}_supported", lambda: is_fast)
    with at_call(Classifier, "forward", 1, stop):
        floodingx("train", *quick, "--method=plain", "--precision", precision, fails=True)
    assert (f"no fast {precision} kernels" in floodingx.err) == (
        precision != "fp32" and not is_fast
    )


def test_under_fp16_an_overflow_skips_the_step_and_a_lasting_one_ends_the_run(small_model):
    job = job_for(small_model, "tavat", precision="fp16", warmup="0", epochs=40)
    learner, model = Learner(job, METHODS["tavat"]), job.classifier.model
    before = model.classifier.weight.clone()
    with model.classifier.register_forward_hook(lambda _, __, logits: logits * math.inf):
        for _ in range(16):
            learner.step()
        with pytest.raises(ValueError, match="--precision bf16"):
            learner.step()
    assert torch.equal(model.classifier.weight, before)
    assert learner.method.table.isfinite().all()


def test_the_folder_tells_the_story_of_the_run(floodingx, quick, tmp_path):
    write_rows(tmp_path / "held.csv", 10, seed=3)
    flags = "--validation-file held.csv --level 0.3 --epochs 8 --output out"
    printed = floodingx("train", *quick, *flags.split())
    assert re.search(r"step 9/72 .*\d\d:\d\d left", floodingx.err)
    stored = json.loads((tmp_path / "out/settings.json").read_text())
    assert {"method": "flooding", "level": 0.3, "seed": 42}.items() <= stored["settings"].items()
    assert stored["data"]["train"]["labels"] == {"neg": 36, "pos": 36}
    last = [event for event in log_of(tmp_path / "out") if event["event"] == "train"][-1]
    assert last["raw_loss"] == pytest.approx(0.3, abs=0.06)
    assert last["flooded_loss"] > max(0.3, last["raw_loss"])
    assert 0 < last["reversed_share"] < 1

    model = transformers.AutoModelForSequenceClassification.from_pretrained("out")
    texts, labels = zip(*make_rows(10, seed=3), strict=True)
    inputs = transformers.AutoTokenizer.from_pretrained("out")(list(texts), padding=True)
    targets = torch.tensor([model.config.label2id[label] for label in labels])
    loss = model(**inputs.convert_to_tensors("pt"), labels=targets).loss.item()
    assert result_of(tmp_path / "out")["validation_loss"] == pytest.approx(loss, abs=1e-5)
    assert f"loss {loss:.3f}" in printed


def test_a_trained_head_keeps_its_order_and_another_is_replaced(floodingx, quick, tmp_path):
    floodingx("train", *quick, "--method=plain", "--output=first")
    config = json.loads((tmp_path / "first/config.json").read_text())
    config |= {"id2label": {0: "POS", 1: "NEG"}, "label2id": {"POS": 0, "NEG": 1}}
    (tmp_path / "first/config.json").write_text(json.dumps(config))
    again = [*quick, "--model=first", "--method=plain", "--epochs=1"]
    floodingx("train", *again, "--output=second")
    with (tmp_path / "rows.csv").open("a") as file:
        file.write("the film,meh\nthe plot,meh\n")
    floodingx("train", *again, "--output=third")
    orders = [transformers.AutoConfig.from_pretrained(n).id2label for n in ("second", "third")]
    assert orders == [{0: "pos", 1: "neg"}, {0: "meh", 1: "neg", 2: "pos"}]


def test_flooding_x_is_plain_training_until_it_finds_a_level(floodingx, quick, tmp_path):
    floodingx("train", *quick, "--method=plain", "--epochs=2", "--output=plain")
    printed = floodingx("train", *quick, "--epochs=2", "--probe-every=5", "--output=x")
    assert "never flooded" in printed
    assert any(event["event"] == "reading" for event in log_of(tmp_path / "x"))
    torch.testing.assert_close(weights(tmp_path / "x"), weights(tmp_path / "plain"), rtol=0, atol=0)


def test_flooding_x_climbs_once_it_has_found_a_level(floodingx, quick, tmp_path):
    probing = ["--probe-every=6", "--probe-batches=4", "--rule=rise"]
    printed = floodingx("train", *quick, "--epochs=10", *probing, "--output=x")
    log = log_of(tmp_path / "x")
    (found,) = [event for event in log if event["event"] == "level"]
    assert f"Flooded at {found['level']:.3g}" in printed
    steps = [event for event in log if event["event"] == "train"]
    assert all(event["reversed_share"] == 0 for event in steps if event["step"] < found["step"])
    assert steps[-1]["reversed_share"] > 0
    floodingx("train", *quick, "--epochs=10", "--method=plain", "--output=plain")
    losses = [result_of(tmp_path / name)["validation_loss"] for name in ("x", "plain")]
    assert losses[0] > 1.2 * losses[1]


def test_find_level_prints_a_command_that_works_as_printed(floodingx, quick, tmp_path):
    name = "-my rows; $(x).csv"
    (tmp_path / name).write_text((tmp_path / "rows.csv").read_text().replace("text,", "it's,", 1))
    flags = [f"--file={name}", "--text", "it's", "--header", "--epochs=10", "--probe-every=9"]
    printed = floodingx("find-level", *quick, *flags, "--rule=rise", "--output=search")
    search = result_of(tmp_path / "search")["search"]
    assert f"Flood level {search['level']:.3g}, from {search['source']}" in printed
    assert (tmp_path / "search/search.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "search/accordance.png").read_bytes().startswith(b"\x89PNG")
    program, *command = shlex.split(printed.splitlines()[-1])
    assert program == "floodingx"
    floodingx(*command)
    level = f"{search['level']:.3g}"
    floodingx("train", *quick, "--epochs=10", "--level", level, "--output=by-hand")
    assert_same_run(tmp_path / f"search-{level}", tmp_path / "by-hand")


def test_the_three_quarters_rule_turns_earlier(floodingx, quick, tmp_path):
    found = {}
    for rule, words in (("zero", "turned positive"), ("three-quarters", "rose above -0.25")):
        flags = [
            "--epochs=10",
            "--probe-every=6",
            "--probe-batches=4",
            "--rule",
            rule,
            "--output",
            rule,
        ]
        assert words in floodingx("train", *quick, *flags)
        found[rule] = next(e["step"] for e in log_of(tmp_path / rule) if e["event"] == "level")
    assert found["three-quarters"] <= found["zero"]


@pytest.mark.parametrize(("rows", "interval"), [(67_349, 526), (3_668, 112), (640, 20), (2, 1)])
def test_probes_are_spaced_by_the_size_of_the_run(rows, interval):
    assert default_probe_every(Schedule(make_settings("flooding-x"), rows), 8) == interval


def test_find_level_says_when_it_finds_none(floodingx, quick):
    printed = floodingx("find-level", *quick, "--epochs=1", "--probe-every=1000")
    assert "No flood level" in printed
    assert "--method flooding-x-two-runs" in printed


def test_the_plot_shows_the_readings_the_error_band_and_the_range(tmp_path):
    names = ("step", "loss", "validation_loss", "accordance", "standard_error")
    rows = [(1, 0.5, 0.6, -0.5, 0.1), (2, 0.1, None, 0.25, 0.05)]
    readings = [dict(zip(names, row, strict=True)) for row in rows]
    search = {"source": "accordance", "low": 0.1, "level": 0.2, "high": 0.5, "threshold": 0}
    losses, accordance = draw_search(readings, search, tmp_path / "plot.png").axes
    assert list(losses.lines[0].get_ydata()) == [0.5, 0.1]
    assert list(losses.lines[1].get_ydata()) == pytest.approx([0.6, math.nan], nan_ok=True)
    assert (losses.patches[0].get_y(), losses.patches[0].get_height()) == (0.1, 0.4)
    band = accordance.collections[0].get_paths()[0].get_extents()
    assert (band.ymin, band.ymax) == pytest.approx((-0.7, 0.35))
    assert losses.get_yscale() == "log"
    readings[1]["loss"] = -0.1  # as a loss of the user's own may be
    assert draw_search(readings, search, None).axes[0].get_yscale() == "linear"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--method flooding", "needs --level"),
        ("--method pgd --level 0.1", "--level has no effect with pgd"),
        ("--method plain --adv-steps 2", "belongs to pgd, freelb, tavat, infobert"),
        ("--level nan", "--level: must be a number"),
        ("--epochs 0", "--epochs: must be a whole number"),
        ("--warmup 0.1", "--warmup: must be steps"),
        ("--max-length 41", "takes 5 to 40 tokens"),
        ("--device cuda:99", "cuda:99"),
        ("--device fast", "--device is 'fast'"),
        ("--model ./nowhere", "--model ./nowhere could not be loaded"),
        ("--text a b c", "one text or two"),
        ("--output rows.csv", "is a file"),
        ("--output .", "holds files that are not a run's"),
        ("--learning-rate 1e30 --method plain", "Lower --learning-rate"),
    ],
)
def test_bad_flags_are_named(floodingx, quick, flags, message):
    assert message in floodingx("train", *quick, *flags.split(), fails=True)


@pytest.mark.parametrize(
    ("command", "present", "absent"),
    [
        ("train", "Number of passes over the training rows. (default: 10; 6 for pgd", "--attacks"),
        ("find-level", "turn, rise, zero, three-quarters. (default: turn)", "--adv-steps"),
        ("compare", "Number of passes over the training rows. (default: 10)", "--preset"),
        ("table", "--levels LEVEL [LEVEL ...] Flood plain training", "--fail-if-easier"),
        ("inspect", "--keep-labels", "--epochs"),
    ],
)
def test_help_gives_a_commands_own_flags_and_defaults(floodingx, command, present, absent):
    text = " ".join(floodingx(command, "--help").split())
    assert present in text
    assert absent not in text


@pytest.mark.parametrize("command", ["train", "compare"])
def test_help_begins_with_the_flags_of_a_first_run(floodingx, command):
    first = floodingx(command, "--help").split("for a first run:")[1].split("\n\n")[0]
    flags = re.findall(r"^  (--[a-z-]+)", first, re.MULTILINE)
    assert {"--file", "--model", "--output", "--epochs"} < set(flags)
    assert len(flags) <= 14


def test_the_trainer_loads_none_of_the_commands():
    program = "from floodingx_ext.finetune import FloodingTrainer; import sys; print(*sys.modules)"
    loaded = run_python("-c", program).stdout.split()
    assert "floodingx_ext.finetune._trainer" in loaded
    application = r"floodingx_ext\.(finetune\._train\b|data|robustness|_runs|_cli)"
    assert [name for name in loaded if re.match(application, name)] == []


@pytest.mark.parametrize(("name", "study"), [("flood-level", overfitting), ("results", evidence)])
def test_a_studys_page_shows_what_its_recorded_runs_give(name, study):
    assert study.tables(study.RESULTS) in (ROOT / f"docs/{name}.md").read_text()


def test_the_pages_show_the_recorded_study_of_bert_base():
    pages = (ROOT / "README.md").read_text() + (ROOT / "docs/results.md").read_text()
    assert [table for table in bert_base.tables(bert_base.RESULTS) if table not in pages] == []


def stored_attack_as(folder, name, outcomes, attack="wordnet-swap"):
    copy = folder / name / attack
    shutil.copytree(ROOT / "tests/stored/compare-1/rows.csv/plain-seed42/wordnet-swap", copy)
    described = json.loads((copy / "settings.json").read_text())
    (copy / "settings.json").write_text(json.dumps(described | {"model": f"runs/{name}"}))
    records = map(json.loads, (copy / "examples.jsonl").read_text().splitlines()[:4])
    lines = (json.dumps(r | {"outcome": o}) for r, o in zip(records, outcomes.split(), strict=True))
    (copy / "examples.jsonl").write_text("\n".join(lines) + "\n")


@pytest.mark.parametrize(
    ("attacks", "joint_rows"),
    [
        ("one-synonym", []),
        ("one-typo mlm-swap mlm-swap-margin", []),
        ("one-typo one-synonym wordnet-swap wordnet-swap-margin", ["every typo and synonym"]),
        ("wordnet-swap wordnet-swap-margin mlm-swap mlm-swap-margin", ["all four searches"]),
    ],
)
def test_the_study_of_bert_base_joins_only_complete_sets_of_attacks(tmp_path, attacks, joint_rows):
    for attack in attacks.split():
        stored_attack_as(tmp_path, "plain-1", "failed succeeded succeeded succeeded", attack)
    bert_base.record(tmp_path, results := tmp_path / "study.json")
    accuracies = bert_base.tables(results)[1]
    titles = ["every typo and synonym", "all four searches"]
    assert [title for title in titles if f"| {title} | 25.0 |" in accuracies] == joint_rows


def test_the_study_of_bert_base_pairs_models_from_different_folders(tmp_path):
    shutil.copytree(ROOT / "tests/stored/run-1-find-level", tmp_path / "a/run-1-find-level")
    stored_attack_as(tmp_path / "a", "plain-1", "failed succeeded succeeded succeeded")
    stored_attack_as(tmp_path / "b", "turn-1", "failed failed failed skipped")
    stored_attack_as(tmp_path / "b", "turn-2", "failed failed failed failed")
    for folder in "ab":
        bert_base.record(tmp_path / folder, results := tmp_path / "study.json")
    turns, accuracies, gains = bert_base.tables(results)
    assert "| run-1-find-level | 6 | 0.697, at step 6 | none |" in turns
    assert "| no attack | 100.0 | 75.0 | 100.0 |" in accuracies
    assert "| WordNet-Swap | 25.0 | 75.0 | 100.0 |" in accuracies
    assert gains.startswith("| gain under | turn-1 over plain-1 |\n")
    # Bonett and Price's interval for two wins in four rows is 2/6 +- 1.96 * sqrt((4 - 4/6) / 36).
    assert "| WordNet-Swap | +50.0 (-26.3 to +93.0) |" in gains
    bert_base.plot(results)
    assert results.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
