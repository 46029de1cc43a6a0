"""``compare``, on cases whose verdict is known."""

import copy
import json
import math
import re
import shutil

import numpy
import pandas
import pytest
import torch
import transformers

from benchmarks.verdicts import failed_gates, false_verdicts
from floodingx_ext.finetune import train
from floodingx_ext.finetune._train.learner import Learner
from floodingx_ext.robustness import attack, compare
from floodingx_ext.robustness._attacks.folder import AttackFolder
from floodingx_ext.robustness._attacks.run import AttackRun
from floodingx_ext.robustness._changes import changed_words
from floodingx_ext.robustness._judging.attacked import AttackedModel, StoredAttack
from floodingx_ext.robustness._judging.judge import judge
from floodingx_ext.robustness._judging.metrics import (
    calibration_error,
    examples_to_settle,
    formatted,
    paired_difference,
)
from floodingx_ext.robustness._table.files import write_tables
from tests.finetune.helpers import VOCABULARY, make_rows, result_of, weights, write_rows
from tests.finetune.test_resume import Killed, at_call, die
from tests.reference import ROOT

ROWS = pandas.DataFrame(make_rows(60, seed=7), columns=["text", "label"])


@pytest.fixture
def options(resource_flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pairs = (flag.removeprefix("--").split("=") for flag in resource_flags)
    return {name.replace("-", "_"): value for name, value in pairs}


@pytest.fixture
def tokenizer(trained):
    return transformers.AutoTokenizer.from_pretrained(trained)


class WordSums(transformers.BertForSequenceClassification):
    """Its logit for "pos" is ``scale`` times the sum of its words' weights."""

    def __init__(self, weights, scale=1.0):
        sizes = {"hidden_size": 2, "num_attention_heads": 1, "num_hidden_layers": 0}
        labels = {0: "neg", 1: "pos"}
        super().__init__(transformers.BertConfig(vocab_size=32, id2label=labels, **sizes))
        self.weights = torch.nn.Parameter(torch.tensor([weights.get(w, 0.0) for w in VOCABULARY]))
        self.scale = scale

    def forward(self, input_ids, attention_mask):
        score = self.scale * self.weights[input_ids].sum(1)
        return transformers.modeling_outputs.SequenceClassifierOutput(
            logits=torch.stack([torch.zeros_like(score), score], 1)
        )


def toy_rows():
    """WordNet-Swap can exchange "film" and "plot", and can replace "very"."""
    rows = [
        (f"{'the ' * count}{words}", label)
        for words, label in (("film very", "pos"), ("was", "neg"))
        for count in range(15)
    ]
    return pandas.DataFrame(rows, columns=["text", "label"])


def test_a_model_against_itself(trained, options):
    verdict = compare(ROWS, models=[trained, trained], **options)
    (found,) = verdict.comparisons
    assert (found.outcome, found.hides_scores, verdict.disagreements) == ("not shown", False, [])
    assert {gain["value"] for gain in found.gains.values()} == {0}
    assert "It is not shown" in repr(verdict)
    assert (found.more_examples, "Read the edits" in verdict.page.read_text()) == (None, False)
    stored = json.loads(verdict.page.with_suffix(".json").read_text())
    assert (stored["format"], stored["comparisons"][0]["gains"]) == (1, found.gains)


@pytest.mark.parametrize("scale", [100, 0.01])
def test_scaled_logits_are_no_gain(trained, tokenizer, options, scale):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(trained).train()
    scaled = copy.deepcopy(model)
    for parameter in scaled.classifier.parameters():
        parameter.data *= scale
    verdict = compare(ROWS, models={"a": model, "b": scaled}, tokenizer=tokenizer, **options)
    (found,) = verdict.comparisons
    assert found.outcome == "not shown"
    assert {found.gains[stage]["value"] for stage in ("exact", "worst", "clean")} == {0}
    assert found.gains["char-edit-margin"]["value"] == 0
    confidence = {name: figures[0]["confidence"] for name, figures in verdict.figures.items()}
    assert (confidence["b"] > confidence["a"]) == (scale > 1)
    assert model.training


def test_a_gain_that_comes_from_saturated_probabilities_is_named(tokenizer, options):
    # Two swaps are needed, and after the first a saturated probability has not moved.
    weights = {"film": 2.0, "very": 2.0, "[SEP]": -0.9}
    models = {"plain": WordSums(weights), "scaled": WordSums(weights, scale=100)}
    verdict = compare(
        toy_rows(), models=models, tokenizer=tokenizer, attacks="wordnet-swap", **options
    )
    (found,) = verdict.comparisons
    assert found.gains["usual"]["low"] > 0
    assert (found.outcome, found.hides_scores) == ("not shown", True)
    assert found.gains["margin"]["value"] == found.gains["worst"]["value"] == 0
    assert "came from hiding the scores" in verdict.page.read_text()


def test_a_truly_robust_model_is_harder_and_its_rival_easier(tokenizer, options):
    # No synonym replaces the stop word "a", on which the sturdy model relies.
    rows = toy_rows()
    rows["text"] = [f"{t} a <b>" if c == "pos" else t for t, c in rows.to_numpy()]
    models = {"brittle": WordSums({"film": 2.0, "[SEP]": -1.0})}
    models["<sturdy>"] = WordSums({"a": 2.0, "[SEP]": -1.0})
    given = {"tokenizer": tokenizer, "attacks": "wordnet-swap", **options}
    verdict = compare(rows, models=models, **given)
    (found,) = verdict.comparisons
    assert found.outcome == "harder"
    assert verdict.figures["<sturdy>"][0]["accuracy"]["worst"] == 100
    lost = len(verdict.disagreements)
    assert found.gains["worst"]["value"] == pytest.approx(100 * lost / 30)
    assert {each.fooled for each in verdict.disagreements} == {"brittle"}
    assert "[film -> " in repr(verdict)
    for page in (verdict.page.read_text(), verdict._repr_html_()):
        assert "<del>" in page
        assert "<sturdy>" not in page
        assert "a <b>" not in page
    reverse = compare(rows, models=dict(reversed(models.items())), **given)
    assert reverse.comparisons[0].outcome == "easier"


def test_texts_found_against_one_model_count_against_the_other(tokenizer, options):
    class Step(WordSums):  # gives the same answers, and no score that an attack could follow
        def forward(self, input_ids, attention_mask):
            output = super().forward(input_ids, attention_mask)
            output.logits = output.logits.sign()
            return output

    weights = {"film": 2.0, "very": 2.0, "[SEP]": -0.9}
    models = [WordSums(weights, 2), Step(weights)]
    verdict = compare(
        toy_rows(), models=models, tokenizer=tokenizer, attacks="wordnet-swap", **options
    )
    (found,) = verdict.comparisons
    assert found.gains["margin"]["low"] > 0
    assert (found.gains["worst"]["value"], found.hides_scores) == (0, True)
    assert "falls to 0.0 in the worst case. The searches missed texts that fool it" in str(found)
    assert "hiding" not in str(found)


def test_a_model_that_ignores_the_text_voids_the_verdict(tokenizer, options):
    models = [WordSums({"film": 2.0, "[SEP]": -1.0}), WordSums({"[SEP]": 1.0})]
    verdict = compare(toy_rows(), models=models, tokenizer=tokenizer, **options)
    assert verdict.comparisons[0].outcome == "void"
    assert "Model 2: The model answers 'pos' on 30 of 30" in verdict.comparisons[0].warnings[0]


def test_a_given_model_that_was_not_flooded_is_judged_and_unequal_settings_are_a_note(
    trained, small_model, options
):
    settings = {"model": small_model, "batch_size": 8, "learning_rate": 0.01, "device": "cpu"}
    other = train(trained.parent / "rows.csv", level=1e-9, epochs=11, **settings)
    verdict = compare(models=[trained, other], examples=2, fail_if_easier=True, **options)
    assert (verdict.comparisons[0].outcome, verdict.passed) == ("not shown", True)
    assert any("never reversed a step" in note for note in verdict.notes)
    assert any(note.endswith("unequal: --epochs is 11 against 12.") for note in verdict.notes)


def test_the_plain_model_and_the_search_are_one_training(small_model, options, tmp_path):
    given = {"model": small_model, "batch_size": 8, "learning_rate": 0.01, "epochs": 12}
    given |= {"group_by_length": True, "device": "cpu"}
    rows, probing = write_rows(tmp_path / "rows.csv", 72), {"probe_every": 6, "probe_batches": 4}
    probing["rule"] = "rise"
    with at_call(Learner, "step", 2 * 12 * 9 + 1, die):
        compare(rows, attacks="one-typo", output="out", **given, **probing)
    for method, own in (("plain", {}), ("flooding-x-two-runs", probing)):
        alone = train(rows, method=method, **given, **own)
        shared = weights(tmp_path / f"out/rows.csv/{method}-seed42/model")
        torch.testing.assert_close(shared, weights(alone.output), rtol=0, atol=0)
    assert alone.reversed_steps > 0


def test_one_command_trains_attacks_judges_and_resumes(
    floodingx, small_model, resource_flags, options, tmp_path
):
    write_rows(tmp_path / "rows.csv", 96)
    flags = (
        "--file rows.csv --validation-share 0.25 --batch-size 8 --learning-rate 0.01 --epochs 12"
    )
    flags += " --methods flooding-x-two-runs label-smoothing --seeds 1 2 --attacks wordnet-swap"
    command = ["compare", "--rule=rise", "--model", small_model, *resource_flags, *flags.split()]
    with at_call(AttackRun, "run", 4, die), pytest.raises(Killed):
        floodingx(*command, "--examples=10")
    printed = floodingx(*command)
    assert "Seed by seed" in printed
    assert "Warning" not in printed
    output = tmp_path / "runs/rows-compare"
    stored = json.loads((output / "verdict.json").read_text())
    assert [c["name"] for c in stored["comparisons"]] == ["Two-run Flooding-X", "Label smoothing"]
    assert any(note.startswith("Two-run Flooding-X: Flooding reversed") for note in stored["notes"])
    run = output / "rows.csv/flooding-x-two-runs-seed2"
    own = stored["figures"]["Two-run Flooding-X"][1]
    assert own["flood_level"] == result_of(run / "model")["flood_level"]
    survived = result_of(run / "wordnet-swap")["aua"]["value"]
    assert own["accuracy"]["worst"] <= own["accuracy"]["wordnet-swap"] == pytest.approx(survived)
    assert json.loads((run / "model/settings.json").read_text())["settings"]["group_by_length"]
    links = re.findall(r'(?:src|href)="(.*?)"', (output / "verdict.html").read_text())
    assert len(links) == 12
    assert all((output / link).is_file() for link in links)
    assert "left in all" in floodingx.err
    with at_call(Learner, "step", 1, die):
        assert "Label smoothing" in floodingx(*[c for c in command if c != "label-smoothing"])
    before = {file: file.read_bytes() for file in output.glob("verdict.*")}
    assert "holds another run" in floodingx(*command, "--epochs=2", fails=True)
    assert "rosw.csv" in floodingx(*command, "--file=rosw.csv", f"--output={output}", fails=True)
    assert [file.read_bytes() for file in before] == [*before.values()] != []


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("one", "two or more trained models"),
        ("one two --epochs 3", "--epochs is for training"),
        ("--methods plain", "a method to compare with plain"),
        ("", "There is no data"),
    ],
)
def test_bad_flags_are_named(floodingx, options, flags, message):
    assert message in floodingx("compare", *flags.split(), fails=True)


def surviving(right):
    records = [{"outcome": "failed" if is_right else "succeeded"} for is_right in right]
    return AttackedModel("x", {"char-edit": StoredAttack(records, {}, [])}, fooling={})


def surviving_first(counts, rows, fooled=()):
    attacks = {
        name: surviving([row < count for row in range(rows)]).attacks["char-edit"]
        for name, count in counts.items()
    }
    return AttackedModel("x", attacks, fooling={row: [] for row in fooled})


def test_one_lucky_seed_is_no_verdict():
    half = [True] * 50 + [False] * 50
    pairs = [(surviving(right), surviving(half)) for right in ([True] * 100, [False, *half[1:]])]
    assert judge("x", "y", pairs[:1], ["a"] * 100).outcome == "harder"
    found = judge("x", "y", pairs, ["a"] * 100, spare_rows=10**6)
    assert (found.outcome, found.more_examples) == ("not shown", None)


def test_a_lead_under_single_edits_is_no_verdict_beside_a_loss_in_the_worst_case():
    def model(exact, searched):
        return surviving_first({"one-typo": exact, "char-edit": searched}, 99)

    assert judge("x", "y", [(model(70, 20), model(40, 20))], ["a"] * 99).outcome == "harder"
    found = judge("x", "y", [(model(70, 0), model(40, 20))], ["a"] * 99)
    assert (found.outcome, found.is_behind) == ("not shown", True)


@pytest.mark.parametrize(
    ("by_margin", "in_the_worst_case", "words"),
    [
        (30, 22, "falls to 2.0 in the worst case. The searches missed texts"),
        (30, 17, "falls to -3.0 in the worst case. The searches missed texts"),
        (22, 22, "falls to 2.0 in the worst case. Most of that lead came from hiding"),
        (22, 21, "falls to 1.0 in the worst case. Most of that lead came from hiding"),
    ],
)
def test_a_lead_that_shrinks_is_given_with_what_is_left(by_margin, in_the_worst_case, words):
    def model(usual, margin, worst):
        counts = {"char-edit": usual, "char-edit-margin": margin}
        return surviving_first(counts, 100, fooled=range(worst, margin))

    pair = model(30, by_margin, in_the_worst_case), model(20, 20, 20)
    details = judge("x", "y", [pair], ["a"] * 100).details
    assert f"Its lead of 10.0 points under the usual searches {words}" in details


@pytest.mark.parametrize(
    ("figures", "text"),
    [
        ((-3.33, -6.6, -0.023), "-3.3 (-6.6 to -0.02)"),
        ((-3.33, -6.6, 0.023), "-3.3 (-6.6 to +0.02)"),
        ((2.0, 0.004, 4.0), "+2.0 (+0.004 to +4.0)"),
        ((2.0, -0.06, 4.0), "+2.0 (-0.1 to +4.0)"),
    ],
)
def test_a_bound_near_zero_shows_on_which_side_it_lies(figures, text):
    estimate = dict(zip(("value", "low", "high"), figures, strict=True))
    assert formatted(estimate, is_gain=True) == text


@pytest.mark.parametrize("spread", [0.0, 0.03])
def test_equal_methods_get_a_verdict_about_once_in_twenty_at_most(spread):
    assert false_verdicts(seeds=3, examples=200, spread=spread, trials=300) < 0.08


@pytest.mark.parametrize("classes", [2, 77])
def test_equal_models_seldom_fail_the_gate_and_a_lost_class_fails_it(classes):
    assert failed_gates(classes, seeds=1, redrawn=0.25, trials=400) < 0.07
    assert failed_gates(classes, seeds=1, redrawn=0.25, trials=50, loss=0.7) > 0.5


def test_the_examples_asked_for_settle_the_difference_four_times_in_five():
    size = examples_to_settle([[1] * 12 + [-1] * 6 + [0] * 182], least_gain=0.01)
    draws = numpy.random.default_rng(0).choice([1, -1, 0], (200, size), p=[0.06, 0.03, 0.91])
    shown = [paired_difference([draw.tolist()])["low"] > 0 for draw in draws]
    assert 0.72 < numpy.mean(shown) < 0.92


def test_calibration_error_by_hand():
    found = calibration_error([0.95, 1.0, 0.65, 0.65], [True, False, True, True])
    assert found == pytest.approx(0.5 * abs(0.975 - 0.5) + 0.5 * abs(0.65 - 1))


@pytest.mark.parametrize(
    ("edited", "count"), [("a b c", 0), ("x b y", 2), ("a b b c", 1), ("a bx y c", 1), ("a c", 1)]
)
def test_changed_words(edited, count):
    assert changed_words("a b c", edited) == count


def test_a_cap_on_changed_words_holds(tokenizer, options):
    model = WordSums({"film": 2.0, "very": 2.0, "[SEP]": -0.9})  # it takes two swaps to fool it

    def fooled_lengths(**limit):
        given = {"tokenizer": tokenizer, "attack": "wordnet-swap", "overwrite": True, **options}
        records = AttackFolder(attack(model, toy_rows(), **limit, **given).output / "wordnet-swap")
        return {
            len(r["original"].split()) for r in records.records() if r["outcome"] == "succeeded"
        }

    free = fooled_lengths()
    assert min(free) < 8 < max(free)
    assert fooled_lengths(max_changed=0.25) == {length for length in free if length >= 8}


def test_a_similarity_threshold_holds(trained, small_model, options):
    encoder = transformers.pipeline("feature-extraction", str(small_model), device="cpu")

    def cosines(**limit):
        result = attack(trained, ROWS, attack="char-edit", overwrite=True, **limit, **options)
        found = AttackFolder(result.output / "char-edit").records()
        pairs = [(r["original"], r["adversarial"]) for r in found if r["outcome"] == "succeeded"]
        vectors = [[torch.tensor(encoder(text)[0]).mean(0) for text in pair] for pair in pairs]
        return sorted(torch.cosine_similarity(*pair, dim=0).item() for pair in vectors)

    free = cosines()
    threshold = math.floor(1000 * free[len(free) // 2]) / 1000
    assert free[0] < threshold <= min(cosines(min_similarity=threshold)) + 1e-6


def test_both_texts_of_a_pair_can_be_edited(tokenizer, options):
    rows = pandas.DataFrame({"premise": ["the film"] * 2, "hypothesis": ["a very", "a"]})
    rows["label"] = ["pos", "pos"]
    models = [WordSums({"film": 2.0, "very": 2.0, "[CLS]": -1.0}, scale) for scale in (1, 2)]
    given = {"tokenizer": tokenizer, "attacks": "wordnet-swap", **options}
    for column, worst in (("1", 50), ("2", 100), ("both", 0)):
        verdict = compare(rows, models=models, column=column, output=column, **given)
        assert verdict.figures["Model 1"][0]["accuracy"]["worst"] == worst


@pytest.mark.parametrize("classes", [2, 3])
def test_a_lora_adapter_scores_as_its_merged_model(small_model, tokenizer, options, classes):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    base = transformers.AutoModelForSequenceClassification.from_pretrained(
        small_model, num_labels=classes
    )
    lora = peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)
    model = peft.get_peft_model(base, lora)
    model.save_pretrained("adapter")
    rows = ROWS[:12].assign(label=[0, 1] * 6, text_pair="the plot")
    merged = copy.deepcopy(model).merge_and_unload()
    verdict = compare(rows, models=[merged, "adapter", model], tokenizer=tokenizer, **options)
    confidence = [figures[0]["confidence"] for figures in verdict.figures.values()]
    assert confidence == pytest.approx([confidence[0]] * 3, abs=1e-4)


def test_models_that_cannot_be_attacked_are_named(small_model, tokenizer, options):
    with at_call(Learner, "step", 2, die), pytest.raises(Killed):
        train(ROWS, model=small_model, output="run", device="cpu")
    with pytest.raises(ValueError, match="run holds a training run that has not finished"):
        attack("run", **options)
    result = train(ROWS, model=small_model, output="run", device="cpu")
    assert attack(result, examples=3, **options)["char-edit"]["examples"] == 3
    with pytest.raises(ValueError, match="rows in memory"):
        attack("run", **options)
    with pytest.raises(ValueError, match="needs its tokenizer"):
        attack(WordSums({}), ROWS, **options)
    with pytest.raises(TypeError, match="The model is a Linear"):
        attack(torch.nn.Linear(1, 1), ROWS, tokenizer=tokenizer, **options)


def test_a_stopped_comparison_of_format_1_keeps_its_models_and_records(
    small_model, resource_folder, options, tmp_path
):
    stored = ROOT / "tests/stored/compare-1"
    shutil.copytree(stored, tmp_path / "out")
    write_tables(tmp_path / "out")
    table = (tmp_path / "out/table.md").read_text()
    assert "WordNet-Swap used version 1 of the edits" in table
    assert (
        f"{result_of(stored / 'rows.csv/plain-seed42/wordnet-swap')['aua']['value']:.1f}" in table
    )
    (tmp_path / "wordnet").symlink_to(resource_folder / "wordnet")
    (tmp_path / "small").symlink_to(small_model)
    given = {"model": "small", "encoder": "small", "wordnet": "wordnet", "device": "cpu"}
    given |= {"validation_share": 0.25, "batch_size": 8, "learning_rate": 0.01, "epochs": 6}
    rows = write_rows(tmp_path / "rows.csv", 96)
    with at_call(Learner, "step", 1, die):
        verdict = compare(rows, output="out", attacks="wordnet-swap", examples=8, **given)
    assert verdict.examples == 8
    for file in stored.glob("*/*/wordnet-swap*/*"):
        aside = tmp_path / "out" / file.parent.relative_to(stored) / "edits-1" / file.name
        assert aside.read_bytes() == file.read_bytes()
