"""The exact attacks, any classifier, and the flags for CI, on answers that are known."""

import copy
import json
import re
import shlex
import shutil
import time
from pathlib import Path

import pandas
import pytest
import torch
import transformers
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

from floodingx_ext import _edits
from floodingx_ext.__main__ import main
from floodingx_ext.robustness import attack, compare
from floodingx_ext.robustness._attacks.folder import AttackFolder
from floodingx_ext.robustness._options import can_search
from floodingx_ext.robustness._victims.victim import Victim
from tests.finetune.helpers import SIZES, VOCABULARY, make_rows, save_tokenizer, write_rows
from tests.reference import run_python
from tests.robustness.test_compare import ROWS, WordSums, options, tokenizer  # noqa: F401

# ruff: noqa: F811

CPU = torch.device("cpu")
TYPOS = ["one-typo", "char-edit"] if can_search() else ["one-typo"]
searches = pytest.mark.skipif(not can_search(), reason="needs TextAttack")


def frame(*rows):
    return pandas.DataFrame(rows, columns=["text", "label"])


def records(result, name):
    return AttackFolder(result.output / name).records()


def keyword_rule(*keywords):
    def rule(texts):
        counts = [sum(word in keywords for word in text.split()) for text in texts]
        return [{"neg": 0.5, "pos": count} for count in counts]

    return rule


# One typo destroys a lone keyword, and never two. It creates none.
KINDS = [
    *[("a splendid film", "pos")] * 3,
    *[("splendid and splendid", "pos")] * 2,
    *[("a tedious film", "neg")] * 4,
    ("a wonderful film", "pos"),
]


def numbered(rows):
    """A number keeps equal texts apart, and gets no edit."""
    return frame(*((f"{text} {number}", label) for number, (text, label) in enumerate(rows)))


COUNTED = numbered(KINDS)


def test_a_keyword_rule_by_hand(options):
    result = attack(keyword_rule("splendid"), COUNTED, attack="one-typo", **options)
    found = result["one-typo"]
    assert (found["failed"], found["succeeded"], found["skipped"]) == (6, 3, 1)
    assert (result.accuracy, found["edit_set"]) == (60, _edits.VERSION)
    for record in records(result, "one-typo"):
        if record["outcome"] == "failed":
            assert record["queries"] == 1 + len(_edits.typos(record["original"]))


@pytest.mark.parametrize("length", [6, 40])
def test_the_figure_is_that_of_trying_each_edit_alone(trained, tokenizer, options, length):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(trained).eval()
    tokenizer.model_max_length = length
    wordnet = _edits.find_wordnet(Path(options["wordnet"]), None)
    sets = {"one-typo": _edits.typos, "one-synonym": lambda text: _edits.synonyms(text, wordnet)}
    result = attack(model, ROWS[:16], tokenizer=tokenizer, attack=list(sets), **options)

    def answer(text):
        inputs = tokenizer(text, truncation=True, return_tensors="pt")
        return model.config.id2label[model(**inputs).logits.argmax().item()]

    for name, edits_of in sets.items():
        for record in records(result, name):
            texts = [
                record["original"],
                *(e.apply(record["original"]) for e in edits_of(record["original"])),
            ]
            survives = all(answer(text) == record["label"] for text in texts)
            assert survives == (record["outcome"] == "failed")
    assert min(result["one-typo"]["failed"], *(each["succeeded"] for each in result.values())) > 0


def test_a_models_exact_figure_is_the_same_in_any_company(options):
    rules = [keyword_rule("splendid"), keyword_rule("splendid", "wonderful"), keyword_rule("a")]
    rows, given = numbered(KINDS * 4), {"attacks": TYPOS, "overwrite": True}
    for company in (rules[:2], rules[::2], rules):
        verdict = compare(rows, models=company, **given, **options)
        assert verdict.figures["Model 1"][0]["accuracy"]["exact"] == 60
    assert "Model 1 is right on 90.0% of the examples, and on 60.0% under" in repr(verdict)
    assert "a [splendid -> " in repr(verdict)
    assert verdict.next_command is None  # only the user knows how these were made


@pytest.mark.parametrize(
    "head",
    [
        LogisticRegression(),
        LinearSVC(),
        FixedThresholdClassifier(LogisticRegression(), threshold=0.8),
    ],
)
def test_a_scikit_learn_pipeline_is_judged_by_its_own_predictions(options, head):
    model = make_pipeline(CountVectorizer(), head).fit(ROWS.text, ROWS.label)
    result = attack(model, ROWS[:12], attack=TYPOS, **options)
    for name in result:
        assert result[name]["succeeded"]
        for record in records(result, name):
            assert model.predict([record["adversarial"] or record["original"]]) == record["answer"]


def test_a_transformers_pipeline_with_or_without_code_of_its_own(trained, options):
    class Swapping(transformers.TextClassificationPipeline):
        def preprocess(self, inputs, **more):
            return super().preprocess(inputs.replace("good", "bad"), **more)

    stock = transformers.pipeline("text-classification", str(trained), device="cpu")
    own, rows = Swapping(model=stock.model, tokenizer=stock.tokenizer, device="cpu"), ROWS[:12]
    found = [
        attack(m, rows, attack="one-typo", overwrite=True, **options) for m in (trained, stock, own)
    ]
    assert found[0]["one-typo"]["aua"] == found[1]["one-typo"]["aua"]
    assert found[2]["one-typo"]["skipped"] == rows.text.str.contains("good").sum() > 0


def test_the_time_left_is_estimated_from_whole_batches_of_examples(options, capsys):
    rows = frame(*((f"{text} film", label) for text, label in make_rows(40)))
    attack(keyword_rule("good", "fine", "great"), rows, attack="one-typo", **options)
    lines = [line for line in capsys.readouterr().err.splitlines() if line.endswith(" left")]
    assert lines == ["example 40/40  00:00 left"]


def test_a_slow_model_shows_progress_and_saves_its_work_as_it_goes(options, capsys, monkeypatch):
    scored, saved_at = [], {}

    def slow(texts):
        scored.extend(texts)
        files = Path("runs").glob("*/one-typo/examples.jsonl")
        saved_at[len(scored)] = sum(len(file.read_text().splitlines()) for file in files)
        return keyword_rule("splendid")(texts)

    monkeypatch.setattr(time, "monotonic", lambda: len(scored))  # a second for each text
    assert attack(slow, numbered(KINDS * 4), attack="one-typo", **options).accuracy == 60
    assert len(re.findall(r"example \d+/40", capsys.readouterr().err)) > 5
    assert saved_at[max(saved_at)] > 35


def test_a_success_must_fool_the_model_on_that_text_alone(options):
    def by_batch(texts):
        return [[0.0, 1.0] if len(texts) == 1 else [1.0, 0.0]] * len(texts)

    with pytest.raises(ValueError, match="wrongly in a batch, but rightly alone"):
        attack(by_batch, COUNTED.assign(label=1), attack="one-typo", **options)


def test_padding_on_the_left_changes_no_score(tokenizer):
    sizes = {"n_positions": 40, "n_embd": 16, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(vocab_size=len(VOCABULARY), initializer_range=0.5, **sizes)
    model = transformers.GPT2ForSequenceClassification(config).eval()
    tokenizer.padding_side = "left"
    rows = [(text,) for text, _ in make_rows(12)]
    alone = [model(**tokenizer(*row, return_tensors="pt")).logits for row in rows]
    torch.testing.assert_close(Victim(model, CPU, tokenizer).logits(rows), torch.cat(alone))


def test_roberta_is_cut_to_the_positions_that_it_has(tokenizer):
    config = transformers.RobertaConfig(vocab_size=len(VOCABULARY), pad_token_id=1, **SIZES)
    tokenizer.model_max_length = 10**30
    victim = Victim(transformers.RobertaForSequenceClassification(config), CPU, tokenizer)
    assert (victim.scorer.max_length, victim.logits([("good " * 600,)]).shape) == (38, (1, 2))


def test_saved_models_that_are_not_what_loads_are_refused(trained, tmp_path):
    class Deeper(transformers.BertForSequenceClassification):
        def __init__(self, config):
            super().__init__(config)
            self.extra = torch.nn.Linear(2, 2)

    config = transformers.AutoConfig.from_pretrained(trained)
    several = copy.deepcopy(config)
    several.problem_type = "multi_label_classification"
    stock = transformers.BertForSequenceClassification
    for number, (model, message) in enumerate(
        [
            (Deeper(config), r"extra\.bias.*its own class"),
            (stock(several), "multi label"),
            (stock(config), "no tokenizer"),
        ]
    ):
        model.save_pretrained(folder := tmp_path / str(number))
        if number < 2:
            save_tokenizer(folder)
        with pytest.raises(ValueError, match=message):
            Victim(folder, CPU)


@searches
def test_searches_leave_markup_and_typographic_contractions(options):
    texts = ["the film\u2019s plot", "<film very>plot &very;", "plot<cast />"]
    seen = []

    def rule(texts):
        seen.extend(texts)
        return [[0.0, 1.0]] * len(texts)

    attack(
        rule, frame(*((text, 1) for text in texts)), attack=["wordnet-swap", "one-typo"], **options
    )
    assert len(seen) > 20
    assert all(
        any(part in text for part in ("film\u2019s", "<film very>", "<cast />")) for text in seen
    )


@searches
def test_russian_gets_typos_and_no_figure_for_synonyms(options):
    rows = frame(("прекрасный фильм", "pos"), ("скучный фильм", "neg"))
    result = attack(
        keyword_rule("прекрасный"),
        rows,
        attack=["one-typo", "one-synonym", "wordnet-swap"],
        **options,
    )
    assert (list(result), result.accuracy, len(result.notes)) == (["one-typo"], 50, 2)
    with pytest.raises(ValueError, match="no word to edit"):
        attack(keyword_rule("прекрасный"), rows, attack="wordnet-swap", **options)


@searches
def test_words_past_the_cut_use_up_no_query(tokenizer, options):
    tokenizer.model_max_length, short = 8, "the film was a very plot"
    model, given = (
        WordSums({"film": 2.0, "[SEP]": -1.0}),
        {"attack": "wordnet-swap", "query_budget": 20},
    )
    rows = frame((short, "pos"), (short + " cast" * 400, "pos"))
    result = attack(model, rows, tokenizer=tokenizer, **given, **options)
    one, other = ({**record, "row": 0, "seconds": 0} for record in records(result, "wordnet-swap"))
    assert (one, one["outcome"]) == (other, "succeeded")
    assert "first 8 tokens of 1 of the texts" in repr(result)


@searches
def test_a_search_on_saturated_probabilities_warns(tokenizer, options):
    model = WordSums({"film": 2.0, "[SEP]": -1.0}, scale=1000)
    result = attack(model, ROWS[:4], tokenizer=tokenizer, attack="wordnet-swap", **options)
    assert "nothing to steer by" in repr(result)


def test_a_label_with_two_classes_is_refused(floodingx, trained):
    flags = ["--label-map", "no=A", "no=B", "yes=C"]
    assert "gives 'no' both 'A' and 'B'" in floodingx("attack", trained, *flags, fails=True)


def test_the_exact_attacks_run_without_textattack(trained, options, tmp_path):
    program = (
        "import sys; sys.modules['textattack'] = None; from floodingx_ext._cli import main; main()"
    )
    flags = [f"--wordnet={options['wordnet']}", f"--output={tmp_path}", "--json"]
    result = run_python("-c", program, "attack", trained, *flags)
    assert list(json.loads(result.stdout)["attacks"]) == ["one-typo", "one-synonym"], result.stderr


def test_the_checks_for_ci_and_the_next_command(trained, options, tmp_path, capsys):
    write_rows(tmp_path / "test.csv", 40, seed=7)
    shutil.copytree(trained, "stuck")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(trained)
    model.classifier.bias.data[1] += 100
    model.save_pretrained("stuck")

    def run(*words):
        status = main([*map(str, words), "--file=test.csv", "--device=cpu", "--json"])
        return status, json.loads(capsys.readouterr().out or "null")

    status, printed = run("attack", trained, "--attack=one-typo")
    least = f"--min-accuracy={printed['accuracy']}"
    assert (status, run("attack", trained, "--attack=one-typo", least)[0]) == (0, 0)
    assert run("attack", trained, "--attack=one-typo", "--min-accuracy=100")[0] == 3
    assert run("attack", "stuck", "--attack=one-typo", "--min-accuracy=0")[0] == 3
    gated = ["--attacks=one-typo", "--fail-if-easier", least]
    assert run("compare", trained, trained, *gated)[0] == 0
    status, printed = run("compare", trained, "stuck", *gated)
    assert (status, printed["comparisons"][0]["outcome"]) == (3, "void")
    assert printed == json.loads((tmp_path / "runs/model-vs-stuck/verdict.json").read_text())
    assert run("compare", trained, "absent", *gated) == (1, None)


def test_a_void_verdict_ends_in_a_command_that_runs(floodingx, small_model, options, tmp_path):
    rows = write_rows(tmp_path / "rows.csv")
    verdict = compare(
        rows, model=small_model, epochs=1, level=0.01, attacks="one-typo", device="cpu"
    )
    assert verdict.comparisons[0].outcome == "void"
    floodingx(*shlex.split(verdict.next_command)[1:])
    assert (tmp_path / "runs/rows-compare-3-epochs/verdict.json").is_file()
