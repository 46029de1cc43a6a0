"""The ``attack`` command, with real TextAttack searches."""

import csv
import json
import random
import shutil
import sys
from html.parser import HTMLParser

import nltk
import numpy
import pytest
import torch
import transformers

from floodingx_ext.robustness._attacks.folder import AttackFolder
from floodingx_ext.robustness._attacks.kinds import ATTACKS, EXACT
from floodingx_ext.robustness._victims.warnings import warnings_on
from tests.finetune.helpers import VOCABULARY, make_rows, result_of, save_tokenizer, write_rows
from tests.finetune.test_resume import Killed, at_call, die
from tests.reference import ROOT


@pytest.fixture
def attack(floodingx, trained, resource_flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "test.csv", 16, seed=7)

    def run(flags, *more, model=trained, fails=False):
        return floodingx("attack", model, *resource_flags, *flags.split(), *more, fails=fails)

    return run


def records(folder):
    return [{**record, "seconds": 0} for record in AttackFolder(folder).records()]


def test_every_success_fools_the_model_and_substitutes_go_by_their_own_names(
    attack, trained, tmp_path
):
    classify = transformers.pipeline("text-classification", str(trained), device="cpu")
    for name, kind in ATTACKS.items():
        printed = attack(f"--attack {name} --file test.csv --output out")
        found = records(tmp_path / "out" / name)
        assert any(record["outcome"] == "succeeded" for record in found)
        for record in found:
            answer = classify(record["adversarial"] or record["original"])[0]["label"]
            assert answer == record["answer"]
            assert (answer == record["label"]) == (record["outcome"] == "failed")
        page = (tmp_path / "out" / name / "report.html").read_text()
        named = [n for n, k in ATTACKS.items() if f"{k.title} on " in printed + page]
        assert named == [name]
        assert ("is a substitute" in page) == bool(kind.stands_in_for)
        stored = json.loads((tmp_path / "out" / name / "settings.json").read_text())
        assert stored["versions"].get("textattack") == (None if name in EXACT else "0.3.11")


def test_without_data_it_attacks_the_rows_that_training_held_out(attack, trained, tmp_path):
    attack("--attack wordnet-swap")
    stored = json.loads((tmp_path / "runs/model-attacks/wordnet-swap/settings.json").read_text())
    run = json.loads((trained / "settings.json").read_text())
    assert stored["sha256"]["rows"] == run["data"]["validation"]["sha256"]
    shutil.copytree(trained, tmp_path / "copy")
    run["source"]["file"], run["places"] = str(tmp_path / "test.csv"), {}
    (tmp_path / "copy/settings.json").write_text(json.dumps(run))
    assert "has changed since" in attack("--attack wordnet-swap", model="copy", fails=True)


@pytest.mark.parametrize(("flag", "edited"), [("", 1), ("--column Premise", 0)])
def test_one_text_of_a_pair_is_edited_and_the_model_sees_both(
    attack, trained, tmp_path, flag, edited
):
    pairs = [
        ((text, "the film")[:: 1 - 2 * edited], label) for text, label in make_rows(12, seed=8)
    ]
    lines = "".join(f"{first},{second},{label}\n" for (first, second), label in pairs)
    (tmp_path / "pairs.csv").write_text("premise,hypothesis,label\n" + lines)
    attack(f"--attack wordnet-swap --file pairs.csv --output out {flag}")
    stored = json.loads((tmp_path / "out/wordnet-swap/settings.json").read_text())
    assert stored["attacked_column"] == ["premise", "hypothesis"][edited]
    classify = transformers.pipeline("text-classification", str(trained), device="cpu")
    found = records(tmp_path / "out/wordnet-swap")
    assert any(record["outcome"] == "succeeded" for record in found)
    for record in found:
        assert record["other_text"] == "the film"
        pair = (record["adversarial"] or record["original"], "the film")[:: 1 - 2 * edited]
        assert classify({"text": pair[0], "text_pair": pair[1]})["label"] == record["answer"]


def test_killed_extended_or_reordered_an_example_has_one_result(attack, floodingx, tmp_path):
    base = "--attack char-edit --file test.csv --output"
    attack(f"{base} whole")
    with at_call(AttackFolder, "add", 4, die), pytest.raises(Killed):
        attack(f"{base} broken --examples 6")
    with (tmp_path / "broken/char-edit/examples.jsonl").open("a") as file:
        file.write('{"row": 3, "outc')
    attack(f"{base} broken --examples 6")
    assert "3 of 6 examples are already done" in floodingx.err
    attack(f"{base} broken")
    whole = records(tmp_path / "whole/char-edit")
    assert records(tmp_path / "broken/char-edit") == whole
    assert [record["row"] for record in whole] != sorted(record["row"] for record in whole)

    header, *lines = (tmp_path / "test.csv").read_text().splitlines()
    (tmp_path / "test.csv").write_text("\n".join([header, *reversed(lines)]))
    assert "its rows differ" in attack(f"{base} broken", fails=True)
    attack(f"{base} broken --overwrite")
    edits = [
        {r["original"]: (r["adversarial"], r["queries"]) for r in found}
        for found in (whole, records(tmp_path / "broken/char-edit"))
    ]
    assert edits[0] == edits[1]
    assert "its --seed is 0, not 1" in attack(f"{base} broken --seed 1", fails=True)


def test_flipped_labels_are_warned_of_and_can_be_mapped(attack, tmp_path):
    text = (tmp_path / "test.csv").read_text()
    (tmp_path / "test.csv").write_text(text.replace(",pos", ",0").replace(",neg", ",1"))
    base = "--attack wordnet-swap --file test.csv --examples 4 --output"
    assert "labels look flipped" in attack(f"{base} flipped")
    assert "flipped" not in attack(f"{base} mapped --label-map 0=POS 1=neg")
    assert result_of(tmp_path / "mapped/wordnet-swap")["clean"]["value"] == 100


def test_a_model_with_one_answer_looks_robust_and_is_warned_of(attack, trained, tmp_path):
    shutil.copytree(trained, tmp_path / "stuck")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(trained)
    model.classifier.bias.data[1] += 100
    model.save_pretrained(tmp_path / "stuck")
    rows = [f"{text} {number},{label}\n" for number, (text, label) in enumerate(make_rows(24))]
    (tmp_path / "test.csv").write_text("text,label\n" + "".join(rows))
    printed = attack("--attack wordnet-swap --file test.csv", model="stuck")
    assert "Aua% 50.0" in " ".join(printed.split())
    assert "answers 'pos' on 24 of 24 rows, of which 12 have that label" in printed


@pytest.mark.parametrize(
    ("confusion", "warned"),
    [
        ([[4, 96], [0, 100]], True),
        ([[30, 70], [0, 100]], False),  # only biased
        ([[10, 2], [0, 188]], False),  # right about a rare class
        ([[0, 12], [0, 188]], True),
        ([[0, 4], [0, 4]], False),  # too few rows
        ([[0, 50], [0, 0]], False),  # one label, so flipped labels explain it
    ],
)
def test_one_answer_is_told_from_a_rare_class(confusion, warned):
    rows = [
        (label, answer)
        for label in (0, 1)
        for answer in (0, 1)
        for _ in range(confusion[label][answer])
    ]
    warnings = warnings_on(*zip(*rows, strict=True), ["neg", "pos"])
    assert any("The model answers" in warning for warning in warnings) == warned


@pytest.mark.parametrize(
    ("confusion", "is_void"),
    [
        ([[850, 100], [10, 40]], False),  # finds most of a rare class, at the cost of false alarms
        ([[300, 600], [0, 100]], False),  # is wrong more often than right, but is not flipped
        ([[800, 60, 60], [10, 30, 0], [10, 0, 30]], False),
        ([[855, 95], [45, 5]], True),  # raises the alarm at random
        ([[100, 850], [40, 10]], True),  # is flipped
    ],
)
def test_a_filter_for_a_rare_class_need_not_beat_the_commonest_answer(confusion, is_void):
    cells = numpy.ndenumerate(numpy.array(confusion))
    truth, answers = zip(*(cell for cell, count in cells for _ in range(count)), strict=True)
    assert bool(warnings_on(truth, answers, "abc"[: len(confusion)])) == is_void


def test_texts_stay_text_in_the_page_and_the_spreadsheet(attack, tmp_path):
    texts = ["=cmd|'/c good'!A1", "<script>good</script> <img src=x>", '@SUM(1);"=bad', "-2+dull"]
    with (tmp_path / "odd.csv").open("w", newline="") as file:
        rows = zip(texts, ["pos", "pos", "neg", "neg"], strict=True)
        csv.writer(file).writerows([("text", "label"), *rows])
    attack("--attack char-edit --file odd.csv --output out")
    assert {record["original"] for record in records(tmp_path / "out/char-edit")} == set(texts)
    with (tmp_path / "out/char-edit/examples.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert {row["original"].removeprefix("'") for row in rows} == set(texts)
    assert not any(cell.startswith(tuple("=+-@")) for row in rows for cell in row.values())
    tags, parser = set(), HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.add(tag)
    parser.feed((tmp_path / "out/char-edit/report.html").read_text())
    assert "td" in tags
    assert not tags & {"script", "img"}


def test_missing_resources_are_all_named_before_any_work(floodingx, trained, tmp_path, monkeypatch):
    def no_tagger(*_, **__):
        raise LookupError("\n*****\n  Resource not found.")

    monkeypatch.setitem(sys.modules, "tensorflow_hub", None)
    monkeypatch.setattr(nltk, "pos_tag", no_tagger)
    flags = [f"--vectors={tmp_path}", f"--wordnet={tmp_path}", f"--output={tmp_path / 'out'}"]
    error = floodingx("attack", trained, "--attack", "textfooler", "char-edit", *flags, fails=True)
    expected = ["wordlist.pickle", "counterfitted_GLOVE_embedding", "nltk.downloader averaged"]
    expected += ["[paper-attacks]", "wordnet-base", "other figures: wordnet-swap."]
    assert [part for part in expected if part not in error] == []
    assert not (tmp_path / "out").exists()


def test_the_vectors_are_found_in_textattacks_cache(
    floodingx, trained, resource_flags, resource_folder, tmp_path, monkeypatch
):
    monkeypatch.setenv("TA_CACHE_DIR", str(resource_folder))
    flags = [*resource_flags[1:], "--attack=textfooler", f"--output={tmp_path}"]
    assert "TextFooler on 8 examples" in floodingx("attack", trained, *flags)


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("good,pos\nbad,awful\n", "", "line 3 has the label 'awful'"),
        ("good,1\nbad,2\n", "", "line 3 has the label '2'"),
        ("good,pos\n", "--label-map fine=pos", "names 'fine'"),
        ("good <SPLIT> film,pos\n", "", "line 2 holds <SPLIT>"),
        ("good,pos\n", "--column 2", "--column is '2'"),
        ("good,pos\n", "--masked-lm test.csv", "masked language model"),
    ],
)
def test_bad_input_is_named(attack, tmp_path, content, flags, message):
    (tmp_path / "bad.csv").write_text("text,label\n" + content)
    assert message in attack(f"--attack mlm-swap --file bad.csv {flags}", fails=True)


def test_a_mistyped_folder_is_named(attack):
    assert "no folder runs/smaple" in attack("--attack char-edit", model="runs/smaple", fails=True)


def test_an_untrained_model_is_refused(attack, small_model):
    flags = "--attack mlm-swap --file test.csv"
    assert "not a trained classifier" in attack(flags, model=small_model, fails=True)
    assert "no trained head" in attack(flags, "--masked-lm", small_model, fails=True)


def test_texts_are_cut_where_training_cut_them_also_past_512_tokens(floodingx, attack, tmp_path):
    config = transformers.XLNetConfig(len(VOCABULARY), 16, 1, 2, 32, pad_token_id=0)
    transformers.XLNetModel(config).save_pretrained(tmp_path / "xlnet")
    save_tokenizer(tmp_path / "xlnet")
    flags = "--model xlnet --file test.csv --method plain --epochs 1 --max-length 600 --output run"
    floodingx("train", *flags.split())
    attack("--attack wordnet-swap --output out", model="run")
    assert AttackFolder(tmp_path / "out/wordnet-swap").description()["max_length"] == 600


def test_a_model_saved_under_transformers_5_can_be_attacked(attack, tmp_path):
    attack(
        "--attack wordnet-swap --file test.csv --output out",
        model=ROOT / "tests/stored/run-1-finished",
    )
    assert result_of(tmp_path / "out/wordnet-swap")["clean"]["value"] > 90


def test_a_stored_attack_with_version_1_of_the_edits_is_kept_apart(
    attack, floodingx, tmp_path, resource_folder, small_model
):
    stored, folder = ROOT / "tests/stored/attack-1", tmp_path / "out/wordnet-swap"
    shutil.copytree(stored, folder)
    (tmp_path / "wordnet").symlink_to(resource_folder / "wordnet")
    (tmp_path / "encoder").symlink_to(small_model)
    flags = "--attack wordnet-swap --file test.csv --output out --wordnet wordnet --encoder encoder"
    attack(flags, model=ROOT / "tests/stored/run-1-finished")
    assert "are of version 1 of the edits" in floodingx.err
    assert "already done" not in floodingx.err
    for file in stored.iterdir():
        assert (folder / "edits-1" / file.name).read_bytes() == file.read_bytes()
    assert (result_of(folder)["edit_set"], result_of(folder)["examples"]) == (2, 16)


def test_an_attack_leaves_the_callers_state(attack):
    from floodingx_ext.robustness._attacks.textattack.library import textattack

    def state():
        generators = (
            random.getstate(),
            str(numpy.random.get_state()),
            torch.get_rng_state().tolist(),
        )
        levels = transformers.logging.get_verbosity(), textattack.shared.logger.level
        return generators, levels, list(nltk.data.path)

    before = state()
    attack("--attack textbugger --file test.csv --examples 2")
    assert state() == before
    assert textattack.shared.utils.path_in_cache("x").endswith(".cache/textattack/x")
