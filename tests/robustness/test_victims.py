"""Any classifier can be attacked, and gets the figures of its own answers."""

import enum
import itertools

import numpy
import pandas
import peft
import pytest
import torch
import transformers
from sklearn.compose import make_column_transformer
from sklearn.ensemble import VotingClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV
from sklearn.multiclass import OneVsOneClassifier, OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.svm import SVC, LinearSVC, NuSVC

from floodingx_ext import _edits
from floodingx_ext.data import read_examples
from floodingx_ext.robustness import attack
from floodingx_ext.robustness._attacks.folder import AttackFolder
from floodingx_ext.robustness._attacks.targets import make_targets
from floodingx_ext.robustness._victims.victim import Victim
from tests.finetune.helpers import FILLER, VOCABULARY, make_rows
from tests.finetune.test_end_tokens import save_encoder_decoder

CPU = torch.device("cpu")
ROWS = pandas.DataFrame([r for r in make_rows(43) if _edits.typos(r[0])], columns=["text", "label"])
# One typo destroys a lone keyword, and never two. So 6 of these 10 rows survive.
COUNTED = pandas.DataFrame(
    [("a tedious film", "neg")] * 4
    + [("a splendid film", "pos")] * 3
    + [("splendid and splendid", "pos")] * 2
    + [("a wonderful film", "pos")],
    columns=["text", "label"],
)
COUNTED["text"] += [f" {number}" for number in range(10)]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def one_typo(model, rows, **options):
    return attack(model, rows, attack="one-typo", device="cpu", **options)


def records(result):
    found = AttackFolder(result.output / "one-typo").records()
    return [{**record, "seconds": 0} for record in found]


def victim_of(model, rows):
    return Victim(model, CPU, targets=make_targets(read_examples(rows)))


def rule(no="neg", yes="pos", contain=list):
    return lambda texts: contain([yes if "splendid" in text.split() else no for text in texts])


class Mood(enum.Enum):
    BAD, GOOD = "neg", "pos"


@pytest.mark.parametrize(
    ("function", "labels"),
    [
        (rule(), ["neg", "pos"]),
        (rule(" Neg.\n", "POS"), ["neg", "pos"]),
        (rule(contain=numpy.array), ["neg", "pos"]),
        (rule(contain=iter), ["neg", "pos"]),
        (rule(contain=pandas.Categorical), ["neg", "pos"]),
        (rule(contain=lambda x: pandas.Series(x, range(len(x), 0, -1))), ["neg", "pos"]),
        (rule(contain=lambda x: pandas.DataFrame({"label": x, "score": 0.9})), ["neg", "pos"]),
        (rule({"label": "neg", "score": 0.6}, {"label": "pos", "score": 0.7}), ["neg", "pos"]),
        (rule([{"label": "neg"}], [{"label": "pos"}]), ["neg", "pos"]),
        (rule(Mood.BAD, Mood.GOOD), ["neg", "pos"]),
        (rule(0, 1, torch.tensor), [0, 1]),
        (rule(numpy.int64(5), numpy.int64(1)), [5, 1]),
        (rule(0.0, 1.0), [0, 1]),
        (rule(False, True), [False, True]),
        (rule(False, True, numpy.array), [0, 1]),
        (rule({"label": 0, "score": 0.9}, {"label": 1, "score": 0.1}), [0, 1]),
    ],
)
def test_a_function_that_returns_labels(function, labels):
    rows = COUNTED.assign(label=[labels[label == "pos"] for label in COUNTED.label])
    assert one_typo(function, rows).accuracy == 60
    assert not victim_of(function, rows).has_scores


@pytest.mark.parametrize(("no", "yes"), [("negative", "positive"), (0, 1), (1, 0), ("neg", "good")])
def test_other_spellings_need_a_label_map(no, yes):
    with pytest.raises(ValueError, match="--label-map"):
        one_typo(rule(no, yes), COUNTED)
    assert one_typo(rule(no, yes), COUNTED, label_map={"neg": no, "pos": yes}).accuracy == 60


def test_another_spelling_is_found_on_the_one_row_where_a_rule_fires():
    rows = pandas.DataFrame(
        {"text": [f"film {n}" for n in range(400)], "label": ["neg", "pos"] * 200}
    )
    for row in (1, 201, 399):
        changed = rows.assign(text=rows.text.replace(f"film {row}", "splendid"))
        with pytest.raises(ValueError, match="'junk' on 1 of"):
            victim_of(rule("neg", "junk"), changed)


@pytest.mark.parametrize("answer", ["I cannot say", "", None, float("nan"), pandas.NA])
def test_an_occasional_answer_that_is_no_class_counts_as_wrong(answer):
    def function(texts):
        return [answer if text.endswith(" 0") else rule()([text])[0] for text in texts]

    result = one_typo(function, COUNTED)
    assert result.accuracy == 50
    (record,) = [found for found in records(result) if found["original"].endswith(" 0")]
    assert (record["outcome"], record["answer"]) == ("skipped", "(no class of the data)")


@pytest.mark.parametrize(
    "function",
    [
        lambda texts: None,
        lambda texts: [None] * len(texts),
        lambda texts: "p" * len(texts),
        lambda texts: ["pos"],
        lambda texts: [0.7] * len(texts),
        lambda texts: [("pos", 0.7)] * len(texts),
        rule({"neg": 1, "pos": 0}, {"neg": 0, "pos": 1, "other": 2}),
        rule("neg", [0.1, 0.9]),
    ],
)
def test_what_is_neither_labels_nor_scores_is_refused(function):
    with pytest.raises(ValueError, match="a label for each text, or else one score"):
        one_typo(function, COUNTED)


@pytest.mark.parametrize(
    ("usual", "rare", "are_probabilities"),
    [
        ([0.7, 0.2, 0.1], [0.33, 0.33, 0.33], True),
        ([0.33, 0.33, 0.33], [0.7, 0.2, 0.2], True),
        ([0.6, 0.4], [0.0, 0.0], True),
        ([0.66796875, 0.333984375], [0.5, 0.5], True),  # bfloat16
        ([2.0, -1.0], [0.25, 0.75], False),
    ],
)
def test_a_texts_scores_do_not_depend_on_its_batch(usual, rare, are_probabilities):
    victim = victim_of(rule(usual, rare), COUNTED[:5])
    together = victim.logits([("dull",), ("splendid",)])
    alone = torch.cat([victim.logits([("dull",)]), victim.logits([("splendid",)])])
    assert torch.equal(together, alone)
    assert together[0].tolist() == pytest.approx(numpy.log(usual) if are_probabilities else usual)


def bag_of_words(head, *first_steps):
    return make_pipeline(*first_steps, TfidfVectorizer(), head)


def exact_accuracy(predict):
    def survives(text, label):
        return set(predict([text, *(typo.apply(text) for typo in _edits.typos(text))])) == {label}

    return 100 * numpy.mean(list(map(survives, ROWS.text, ROWS.label)))


@pytest.mark.parametrize(
    "model",
    [
        GridSearchCV(bag_of_words(LogisticRegression()), {"logisticregression__C": [1, 9]}, cv=2),
        RandomizedSearchCV(bag_of_words(LinearSVC()), {"linearsvc__C": [1, 9]}, n_iter=2, cv=2),
        bag_of_words(GridSearchCV(SVC(), {"C": [1, 9]}, cv=2)),
        bag_of_words(VotingClassifier([("a", LinearSVC()), ("b", LogisticRegression())])),
    ],
)
def test_searches_and_votes_of_scikit_learn(model):
    model.fit(ROWS.text, ROWS.label)
    assert one_typo(model, ROWS).accuracy == pytest.approx(exact_accuracy(model.predict))
    assert victim_of(model, ROWS).has_scores == ("Voting" not in repr(model))


def review(texts):
    return pandas.DataFrame({"review": texts})


@pytest.mark.parametrize(
    ("first_step", "contain"),
    [
        (FunctionTransformer(lambda texts: texts.str.lower()), pandas.Series),
        (FunctionTransformer(lambda frame: frame["review"].str.lower()), review),
        (make_column_transformer((TfidfVectorizer(), "review")), review),
        (make_column_transformer((TfidfVectorizer(), 0)), lambda t: review(t).to_numpy()),
        (FunctionTransformer(lambda rows: [r[0] for r in rows]), lambda t: review(t).to_numpy()),
        (
            make_column_transformer((TfidfVectorizer(), "text")),
            lambda texts: pandas.DataFrame({"id": 1, "text": texts}),
        ),
    ],
)
def test_a_pipeline_gets_its_texts_in_the_form_that_it_was_fitted_on(first_step, contain):
    more = [TfidfVectorizer()] if isinstance(first_step, FunctionTransformer) else []
    model = make_pipeline(first_step, *more, LogisticRegression())
    model.fit(contain(list(ROWS.text)), ROWS.label)
    expected = exact_accuracy(lambda texts: model.predict(contain(texts)))
    assert 0 < one_typo(model, ROWS).accuracy == pytest.approx(expected)


def test_the_columns_of_a_pair_go_by_their_names():
    pairs = pandas.DataFrame({"premise": "a film", "hypothesis": ROWS.text, "label": ROWS.label})
    columns = make_column_transformer((TfidfVectorizer(), 0), (TfidfVectorizer(), 1))
    model = make_pipeline(columns, LogisticRegression())
    model.fit(fitted := pairs[["hypothesis", "premise"]], pairs.label)
    logits = victim_of(model, pairs).logits([("a film", text) for text in ROWS.text])
    numpy.testing.assert_allclose(logits.exp(), model.predict_proba(fitted))
    with pytest.raises(ValueError, match=r"fitted on the columns.*Pass a function"):
        victim_of(model, ROWS)


def test_scikit_learn_models_that_cannot_be_attacked_name_the_way_on():
    plain = bag_of_words(LogisticRegression())
    search = GridSearchCV(plain, {"logisticregression__C": [1]}, cv=2, refit=False)
    several = bag_of_words(OneVsRestClassifier(LogisticRegression()))
    for model, message in [
        (search.fit(ROWS.text, ROWS.label), "refit=True"),
        (several.fit(ROWS.text, pandas.get_dummies(ROWS.label)), "several labels"),
        (LogisticRegression().fit(numpy.eye(40), ROWS.label), "fails on the texts"),
    ]:
        with pytest.raises(ValueError, match=message):
            victim_of(model, ROWS)


@pytest.mark.parametrize("classes", [2, 3, 4])
@pytest.mark.parametrize(
    "head",
    [
        lambda shape: SVC(decision_function_shape=shape),
        lambda shape: NuSVC(nu=0.2, decision_function_shape=shape),
        lambda shape: GridSearchCV(SVC(), {"decision_function_shape": [shape]}, cv=2),
        lambda shape: OneVsOneClassifier(SVC(decision_function_shape=shape)),
        lambda shape: OneVsRestClassifier(SVC(decision_function_shape=shape)),
    ],
)
def test_one_against_one_scores_as_one_against_the_rest(head, classes):
    words = itertools.islice(itertools.cycle(FILLER[4 : 4 + classes]), 40)
    rows = ROWS.assign(label=list(words))
    rows["text"] += " " + rows.label + " " + rows.label
    ovo, ovr = (bag_of_words(head(shape)).fit(rows.text, rows.label) for shape in ("ovo", "ovr"))
    expected = ovr.decision_function(rows.text)
    expected = numpy.stack([-expected, expected], 1) / 2 if classes == 2 else expected
    for model in (ovo, FrozenEstimator(ovo)):
        logits = victim_of(model, rows).logits([(text,) for text in rows.text])
        numpy.testing.assert_allclose(logits, expected, atol=1e-9)


def base_and_tokenizer(small_model):
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(small_model)
    return model, transformers.AutoTokenizer.from_pretrained(small_model)


@pytest.mark.parametrize(
    "kind", [peft.PromptTuningConfig, peft.PromptEncoderConfig, peft.PrefixTuningConfig]
)
def test_a_learned_prompt_takes_positions_from_the_text(small_model, kind):
    base, tokenizer = base_and_tokenizer(small_model)
    model = peft.get_peft_model(base, kind(task_type="SEQ_CLS", num_virtual_tokens=8)).eval()
    model.save_pretrained("adapter")
    text = "good film " * 300
    expected = model(**tokenizer(text, truncation=True, max_length=32, return_tensors="pt")).logits
    for victim in (Victim("adapter", CPU), Victim(model, CPU, tokenizer)):
        assert victim.scorer.max_length == 40 - 8
        torch.testing.assert_close(victim.logits([(text,)]), expected)


def adapter_with_added_tokens(small_model, multiple=None, **options):
    base, tokenizer = base_and_tokenizer(small_model)
    tokenizer.add_tokens(["splendid", "tedious"])
    base.resize_token_embeddings(len(tokenizer), multiple, mean_resizing=False)
    lora = peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False, **options)
    return peft.get_peft_model(base, lora).eval(), tokenizer


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("with_config", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"multiple": 16},
        {"modules_to_save": ["word_embeddings"]},
        {"target_modules": ["word_embeddings", "query"]},
        {"trainable_token_indices": [len(VOCABULARY), len(VOCABULARY) + 1]},
    ],
)
def test_an_adapter_with_added_tokens(small_model, options, with_config):
    model, tokenizer = adapter_with_added_tokens(small_model, **options)
    for part in (model, tokenizer, *[model.config] * with_config):
        part.save_pretrained("adapter")
    text = "a splendid and tedious film"
    one, other = Victim("adapter", CPU), Victim("adapter", CPU)
    expected = model(**tokenizer(text, return_tensors="pt")).logits
    torch.testing.assert_close(one.logits([(text,)]), expected)
    assert one.scorer.fingerprint == other.scorer.fingerprint


def test_added_tokens_need_both_their_embeddings_and_their_tokenizer(small_model):
    model, tokenizer = adapter_with_added_tokens(small_model)
    model.save_pretrained("no-tokenizer", save_embedding_layers=True)
    with pytest.raises(ValueError, match="tokenizer that goes with them is missing"):
        Victim("no-tokenizer", CPU)
    model.save_pretrained("no-embeddings", save_embedding_layers=False)
    for part in (tokenizer, model.config):
        part.save_pretrained("no-embeddings")
        with pytest.raises(ValueError, match="save_embedding_layers=True"):
            Victim("no-embeddings", CPU)


def test_a_model_whose_head_is_kept_apart_names_the_way_on(small_model, tmp_path):
    base, tokenizer = base_and_tokenizer(small_model)
    for part in (base.bert, tokenizer):
        part.save_pretrained("body")
    with pytest.raises(ValueError, match="pass that as a function"):
        Victim("body", CPU)
    (tmp_path / "body/model_head.pkl").touch()
    with pytest.raises(ValueError, match=r"from_pretrained\('body'\)\.predict_proba"):
        Victim("body", CPU)
    with pytest.raises(ValueError, match="Load any other model in Python"):
        Victim("body/model_head.pkl", CPU)


@pytest.mark.parametrize("kind", ["bart", "t5"])
def test_a_text_that_holds_an_end_token_is_attacked(tmp_path, kind):
    save_encoder_decoder(tmp_path / kind, kind)
    rows = pandas.DataFrame({"text": ["good </s> film", "a tedious movie"], "label": [0, 1]})
    assert one_typo(kind, rows)["one-typo"]["examples"] == 2


def with_adapter(model):
    return peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False))


def with_transposed_weights(model):
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = layer.weight.data.T.contiguous().T
    return model


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch lacks oneDNN")
@pytest.mark.parametrize("is_amd", [True, False])
@pytest.mark.parametrize("change", [lambda model: model, with_adapter, with_transposed_weights])
def test_the_quicker_linear_layers_give_the_models_scores(small_model, monkeypatch, is_amd, change):
    features = {"sse4a": is_amd, "avx512_f": True}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features, raising=False)
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(small_model, hidden_size=256)
    model = change(transformers.AutoModelForSequenceClassification.from_config(config)).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(small_model)
    kinds = set(map(type, model.modules()))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        scores = Victim(model, CPU, tokenizer).logits([(text,) for text in ROWS.text])
    assert ("aten::mkldnn_linear" in {event.name for event in profile.events()}) == is_amd
    assert set(map(type, model.modules())) == kinds
    expected = model.double()(**tokenizer([*ROWS.text], padding=True, return_tensors="pt")).logits
    torch.testing.assert_close(scores.double(), expected, rtol=0, atol=1e-5)
