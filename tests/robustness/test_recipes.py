"""Our assembly of the attacks against TextAttack's own, and our metrics against its classes."""

import io
import itertools
import sys
import zipfile

import nltk
import pytest
import torch
from scipy import stats

from floodingx_ext.data._examples import Examples
from floodingx_ext.robustness._attacks.folder import AttackFolder
from floodingx_ext.robustness._attacks.kinds import AttackSettings, ResourcePaths
from floodingx_ext.robustness._attacks.resources import Resources
from floodingx_ext.robustness._attacks.run import AttackRun
from floodingx_ext.robustness._attacks.targets import make_targets
from floodingx_ext.robustness._attacks.textattack import parts
from floodingx_ext.robustness._attacks.textattack.library import textattack
from floodingx_ext.robustness._attacks.textattack.recipes import RECIPES, build_attack
from floodingx_ext.robustness._attacks.textattack.search import attack_text
from floodingx_ext.robustness._judging import metrics as _metrics
from floodingx_ext.robustness._victims.victim import Victim
from tests.finetune.helpers import make_rows

CPU = torch.device("cpu")
ROWS = [
    *make_rows(12, seed=4),
    ("the good film", "neg"),
    ("the films and the casting was very goodly", "pos"),  # words of two pieces
    ("the plot and the cast and the film was a very very dull film and a very bad plot", "neg"),
    ("...", "pos"),
]


@pytest.fixture
def paths(resource_flags, resource_folder, small_model):
    return ResourcePaths(
        vectors=resource_folder / "word_embeddings/paragramcf",
        use=resource_folder,
        wordnet=resource_folder / "wordnet",
        nltk_data=resource_folder / "nltk_data",
        masked_lm=str(resource_folder / "bert-base-uncased"),
        encoder=str(small_model),
    )


def test_a_recipe_that_has_renamed_a_part_is_refused(trained, paths, monkeypatch):
    settings = AttackSettings("wordnet-swap-margin")
    monkeypatch.delattr(sys.modules[RECIPES["textfooler"].__module__], "UntargetedClassification")
    with pytest.raises(ImportError, match="UntargetedClassification"):
        build_attack(settings, Victim(str(trained), CPU), Resources([settings], paths, CPU))


@pytest.mark.parametrize("budget", [None, 9])
@pytest.mark.parametrize("name", RECIPES)
def test_the_papers_attacks_give_what_stock_textattack_gives(
    name, budget, trained, paths, resource_folder, tmp_path, monkeypatch
):
    texts, labels = zip(*ROWS, strict=True)
    examples = Examples("rows", list(zip(texts)), labels, range(len(ROWS)), "row", ["t"], "l", [])
    victim, settings = Victim(str(trained), CPU), AttackSettings(name, query_budget=budget)
    attack_run = AttackRun(
        victim, make_targets(examples), settings, Resources([AttackSettings(name)], paths, CPU)
    )
    summary = attack_run.run(len(ROWS), tmp_path / "out")

    monkeypatch.chdir(resource_folder)  # where "bert-base-uncased" is the stand-in
    monkeypatch.setattr(textattack.shared.utils.install, "TEXTATTACK_CACHE_DIR", resource_folder)
    # The wheel lacks a table that this class opens, and that TextBugger does not use.
    homoglyphs = sys.modules[textattack.transformations.WordSwapHomoglyphSwap.__module__]
    monkeypatch.setattr(homoglyphs, "open", lambda *_, **__: io.StringIO(), raising=False)
    monkeypatch.setattr(nltk.data, "path", [str(paths.nltk_data)])
    assert (
        textattack.shared.attacked_text.words_from_text is textattack.shared.utils.words_from_text
    )
    monkeypatch.setattr(textattack.shared.utils, "device", CPU)
    wrapper = textattack.models.wrappers.HuggingFaceModelWrapper(
        victim.scorer.model, victim.scorer.tokenizer
    )
    stock = RECIPES[name].build(wrapper)
    stock.goal_function.query_budget = budget or float("inf")
    results = [attack_text(stock, (text,), victim.classes.index(c), seed=0) for text, c in ROWS]

    for record in AttackFolder(tmp_path / "out").records():
        result = results[record["row"]]
        assert record["queries"] == result.num_queries
        assert (record["adversarial"] or record["original"]) == result.perturbed_text()
    rates = textattack.metrics.AttackSuccessRate().calculate(results)
    queries = textattack.metrics.AttackQueries().calculate(results)["avg_num_queries"]
    keys = ("original_accuracy", "attack_accuracy_perc", "attack_success_rate")
    ours = [summary[metric]["value"] for metric in _metrics.TITLES]
    assert ours == pytest.approx([*map(rates.get, keys), queries], abs=0.005)
    assert summary["skipped"] > 0
    assert summary["exhausted"] > 0 if budget else summary["succeeded"] > summary["exhausted"] == 0


def test_intervals_against_scipy():
    outcomes = ["succeeded"] * 11 + ["failed"] * 4 + ["exhausted"] * 2 + ["skipped"] * 3
    records = [{"row": i, "outcome": o, "queries": 20 + i * i} for i, o in enumerate(outcomes)]
    summary = _metrics.summarise(records)
    for metric, count, total in (("clean", 17, 20), ("aua", 6, 20), ("suc", 11, 17)):
        low, high = stats.binomtest(count, total).proportion_ci(method="wilson")
        expected = {"value": 100 * count / total, "low": 100 * low, "high": 100 * high}
        assert summary[metric] == pytest.approx(expected)
    interval = stats.ttest_1samp([r["queries"] for r in records[:17]], 0).confidence_interval()
    assert (summary["queries"]["low"], summary["queries"]["high"]) == pytest.approx(interval)
    twice = _metrics.summarise(records * 2, models=2)  # the same examples are no new evidence
    assert all(twice[metric] == pytest.approx(summary[metric]) for metric in _metrics.TITLES)


def test_when_every_example_is_skipped():
    summary = _metrics.summarise([{"row": 1, "outcome": "skipped", "queries": 1}])
    assert [summary[metric]["value"] for metric in _metrics.TITLES] == [0, 0, 0, None]


def test_the_subword_search_is_bounded(paths, monkeypatch):
    language_model = Resources([AttackSettings("mlm-swap")], paths, CPU)["masked_lm"]
    text = textattack.shared.AttackedText("good" + "ly" * 12)  # 8^13 combinations
    assert 0 < len(parts.MaskedWordSwap(language_model, 8, 1000)(text)) <= 8
    tried = itertools.count()
    monkeypatch.setattr(parts, "_is_one_word", lambda _: next(tried) < 0)
    assert parts.MaskedWordSwap(language_model, 8, 50)(text) == []
    assert next(tried) == 50


def test_wordnet_from_a_folder_and_from_nltks_zip(paths, tmp_path, monkeypatch):
    (tmp_path / "corpora").mkdir()
    with zipfile.ZipFile(tmp_path / "corpora/wordnet.zip", "w") as archive:
        for path in paths.wordnet.iterdir():
            archive.write(path, f"wordnet/{path.name}")
    monkeypatch.setattr(nltk.data, "path", [])
    for where in (paths, ResourcePaths(nltk_data=tmp_path, encoder=paths.encoder)):
        wordnet = Resources([AttackSettings("wordnet-swap")], where, CPU)["wordnet"]
        assert wordnet.synonyms("Films") == ["film", "plot", "shoot"]
        assert wordnet.synonyms("fine") == ["good", "poor", "dull"]
        assert wordnet.synonyms("threw") == ["cast", "throw"]
        assert wordnet.synonyms("licence") == []


@pytest.mark.parametrize(
    ("name", "threshold", "window"),
    [
        ("wordnet-swap", 0.840845057, 15),
        ("mlm-swap", 0.2, float("inf")),
        ("char-edit", 0.8, float("inf")),
    ],
)
def test_substitutes_keep_the_recipes_limits(name, threshold, window, trained, paths):
    attack = build_attack(
        AttackSettings(name),
        Victim(str(trained), CPU),
        Resources([AttackSettings(name)], paths, CPU),
    )
    (similarity,) = [c for c in attack.constraints if isinstance(c, parts.Similarity)]
    assert (similarity.threshold, similarity.window_size) == (threshold, window)
    assert attack.get_indices_to_order(textattack.shared.AttackedText("the film was good"))[1] == [
        1,
        3,
    ]


def test_a_sentences_vector_does_not_depend_on_its_batch(paths):
    alone, padded = (
        Resources([AttackSettings("char-edit")], paths, CPU)["encoder"] for _ in range(2)
    )
    vectors = padded(["good film", "the plot was very very dull", "good film"])
    torch.testing.assert_close(vectors[[0, 2]], alone(["good film"]).expand(2, -1))


def candidates(name, text, trained, paths):
    settings = AttackSettings(name)
    attack = build_attack(settings, Victim(str(trained), CPU), Resources([settings], paths, CPU))
    attack.constraints = [c for c in attack.constraints if not isinstance(c, parts.Similarity)]
    original = textattack.shared.AttackedText(text)
    return [each.text for each in attack.get_transformations(original, original_text=original)]


@pytest.mark.parametrize("opening", ["No", "NO", "Not", "Never mind {{ film }} or docs/film/plot,"])
@pytest.mark.parametrize("name", ["char-edit", "mlm-swap"])
def test_a_search_leaves_stop_words_in_any_case_and_placeholders(name, opening, trained, paths):
    kept = opening.removeprefix("Never mind ")
    found = candidates(name, f"{opening} film was good", trained, paths)
    assert found
    assert all(f"{kept} " in text for text in found)


def test_a_search_puts_no_english_synonym_into_a_german_text(trained, paths):
    assert "a plot" in candidates("wordnet-swap", "a film", trained, paths)
    assert candidates("wordnet-swap", "der film war eine Enttäuschung", trained, paths) == []
