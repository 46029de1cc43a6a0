"""The ``table`` command."""

import csv
import itertools
import json
import math
import re

import pytest
from scipy import stats

from floodingx_ext.robustness import _pages
from floodingx_ext.robustness._attacks.run import AttackRun
from floodingx_ext.robustness._judging.metrics import paired_difference
from floodingx_ext.robustness._table.command import TABLE, table_plans
from tests.finetune.helpers import make_rows, result_of, write_rows
from tests.finetune.test_resume import Killed, at_call, die


@pytest.fixture
def table(floodingx, small_model, resource_flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data/sst2").mkdir(parents=True)
    for name, seed in (("train", 0), ("dev", 3)):
        rows = "".join(f"{text}\t{int(label == 'pos')}\n" for text, label in make_rows(32, seed))
        (tmp_path / f"data/sst2/{name}.tsv").write_text("sentence\tlabel\n" + rows)
    base = "--preset trial --data-dir data --output out --examples 6"

    def run(flags, *more, fails=False):
        arguments = [*resource_flags, "--model", small_model, *base.split(), *flags.split(), *more]
        return floodingx("table", *arguments, fails=fails)

    return run


def markdown_rows(folder, name="table.md"):
    lines = [line for line in (folder / name).read_text().splitlines() if line[:1] == "|"]
    head, _, *rows = (re.split(r" \| ", line[2:-2]) for line in lines)
    return [dict(zip(head, row, strict=True)) for row in rows]


def csv_rows(folder):
    with (folder / "table.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_six_methods_by_three_attacks_in_three_formats(table, tmp_path):
    printed = table("--datasets sst2 --attacks textfooler bert-attack textbugger")
    rows, latex = markdown_rows(tmp_path / "out"), (tmp_path / "out/table.tex").read_text()
    methods = ["Plain", "PGD", "FreeLB", "TAVAT", "InfoBERT", "Flooding-X"]
    assert [row["Method"] for row in rows] == methods
    assert "Substitutes" not in printed
    assert len(csv_rows(tmp_path / "out")) == 18
    for row in csv_rows(tmp_path / "out"):
        run = tmp_path / f"out/sst2/{row['method']}-seed42"
        assert float(row["train_seconds"]) == result_of(run / "model")["train_seconds"] > 0
        assert float(row["aua"]) == round(result_of(run / row["attack"])["aua"]["value"], 2)
    queries = result_of(tmp_path / "out/sst2/pgd-seed42/textbugger")["queries"]["value"]
    assert rows[1]["TextBugger #Query"].split()[0] == f"{queries:.1f}"
    body = re.findall(r"^(SST-2 &.*) \\\\\n(.*) \\\\", latex.replace(r"\scriptsize", ""), re.M)
    for row, (figures, intervals) in zip(rows, body, strict=True):
        cells = zip(figures.split("&"), intervals.split("&"), strict=True)
        assert [" ".join("".join(cell).split()) for cell in cells] == list(row.values())
    assert r"Aua\% & Suc\% & \#Query" in latex


def test_failed_cells_are_shown_lose_no_other_and_are_tried_again(table, tmp_path):
    def break_down():
        raise RuntimeError("out of luck")

    flags = "--datasets mrpc sst2 --methods plain pgd --attacks wordnet-swap char-edit"
    with at_call(AttackRun, "run", 1, break_down):
        assert "3 run(s) or attack(s) failed" in table(flags, fails=True)
    plain, pgd, *mrpc = markdown_rows(tmp_path / "out")
    assert (
        plain["WordNet-Swap Aua%"] == mrpc[0]["Char-Edit Aua%"] == mrpc[1]["Training s"] == "failed"
    )
    assert "(" in plain["Char-Edit Aua%"]
    assert "failed" not in pgd.values()
    text = (tmp_path / "out/table.md").read_text()
    assert "out of luck" in text
    assert text.count("no validation file of mrpc") == 1
    assert "MRPC, Plain, seed 42, and 1 more: training failed." in text
    assert "TextFooler" not in text
    table(flags.replace("mrpc", ""))
    assert "failed" not in markdown_rows(tmp_path / "out")[0].values()


def test_a_table_grows_in_pieces_and_survives_a_kill_or_a_clash(table, tmp_path):
    flags = "--datasets sst2 --methods plain --attacks mlm-swap --seeds 1 2"
    with at_call(AttackRun, "run", 2, die), pytest.raises(Killed):
        table(flags)
    assert markdown_rows(tmp_path / "out")[0]["MLM-Swap Aua%"] == "not run"
    (first,) = csv_rows(tmp_path / "out")
    table(flags)
    write_rows(tmp_path / "my_rows|$x&.csv")
    table("--methods flooding tavat --level 0.2 --attacks mlm-swap --file my_rows|$x&.csv")
    assert "holds another run" in table(f"{flags} --epochs 3", fails=True)
    rows, seeds = markdown_rows(tmp_path / "out"), csv_rows(tmp_path / "out")[:2]
    assert seeds[0] == first
    assert [row["Method"] for row in rows] == ["Plain (2 seeds)", "TAVAT", "Flooding"]
    mean = sum(float(seed["aua"]) for seed in seeds) / 2
    assert float(rows[0]["MLM-Swap Aua%"].split()[0]) == pytest.approx(mean, abs=0.06)
    assert rows[1]["Data"] == r"my\_rows\|\$x\&.csv"
    assert r"my\_rows\textbar{}\$x\&.csv" in (tmp_path / "out/table.tex").read_text()


def test_two_runs_flood_at_the_searchs_level_and_count_both_times(table, tmp_path):
    flags = "--epochs 24 --learning-rate 0.01 --probe-batches 4 --rule three-quarters"
    printed = table(f"--datasets sst2 --methods flooding-x-two-runs --attacks mlm-swap {flags}")
    run = tmp_path / "out/sst2/flooding-x-two-runs-seed42"
    search, model = result_of(run / "model/search"), result_of(run / "model")
    assert model["flood_level"] == search["search"]["level"] > 0
    assert f"flooded at {model['flood_level']:.3g}, from accordance" in printed
    (row,) = csv_rows(tmp_path / "out")
    assert float(row["train_seconds"]) > model["search_seconds"] == search["train_seconds"]


def test_two_runs_in_the_layout_of_an_earlier_release_open(table, floodingx, small_model, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/table.json").write_text('{"kind": "floodingx_ext.Table", "format": 1}')
    run = tmp_path / "out/sst2/flooding-x-two-runs-seed42"
    flags = "--epochs 24 --learning-rate 0.01 --probe-batches 4 --rule three-quarters"
    sizes = "--dataset sst2 --data-dir data --rows 16 --validation-rows 8 --max-length 32"
    own = [f"--model={small_model}", f"--output={run / 'search'}", "--batch-size=16"]
    floodingx("find-level", *flags.split(), *sizes.split(), *own)
    search = result_of(run / "search")
    command = f"--datasets sst2 --methods flooding-x-two-runs --attacks mlm-swap {flags}"
    assert "an earlier release left unfinished" in table(command, fails=True)
    level = f"--level={search['search']['level']}"
    floodingx("train", *flags.split()[:4], *sizes.split(), *own, level, f"--output={run / 'model'}")
    table(command)
    model, (row,) = result_of(run / "model"), csv_rows(tmp_path / "out")
    assert model["flood_level"] == search["search"]["level"] == float(row["flood_level"])
    assert not (run / "model/search").exists()
    seconds = search["train_seconds"] + model["train_seconds"]
    assert float(row["train_seconds"]) == pytest.approx(seconds)


def test_seeds_with_other_settings_or_with_flaws_are_not_pooled(table, tmp_path):
    base = "--datasets sst2 --attacks wordnet-swap --learning-rate 0.01 --epochs 24"
    table(f"{base} --methods plain flooding --level 0.3 --seeds 1 2 3")
    table(f"{base} --methods plain --seeds 4 --weight-decay 0.5")
    table(f"{base} --methods flooding --level 0.3 --seeds 4")
    log = tmp_path / "out/sst2/flooding-seed2/model/log.jsonl"
    log.write_text(re.sub(r'"reversed_share": [\d.]+', '"reversed_share": 0', log.read_text()))
    table(f"{base} --methods plain --seeds 1")
    assert [row["Method"] for row in markdown_rows(tmp_path / "out")] == [
        "Plain (seeds 1, 2, 3)",
        "Plain (seed 4)",
        "Flooding (seeds 1, 3, 4)",
        "Flooding (seed 2)",
    ]
    sound, void = markdown_rows(tmp_path / "out", "gains.md")
    assert sound["Clean%"].endswith("/2")  # seed 4 has no equal plain run
    assert void["Method"] == "Flooding (seed 2), void"
    notes = (tmp_path / "out/gains.md").read_text()
    assert "seed 4: The settings are unequal: --weight-decay is 0.01 against 0.5" in notes


def test_gains_are_over_plain_training_on_the_same_seeds_and_examples(table, tmp_path):
    base = "--datasets sst2 --attacks wordnet-swap --examples 20"
    table(f"{base} --methods plain --seeds 1 2 3 --learning-rate 1e-6")
    assert "No method" in (tmp_path / "out/gains.md").read_text()
    learning = "--learning-rate 0.01 --epochs 24"
    table(f"{base} --methods flooding --level 0.1 --seeds 2 3 4 {learning}")
    table(f"{base} --methods pgd --seeds 1 --query-budget 3")  # not comparable
    for name in ("table.md", "gains.md"):  # plain training at that rate has learnt nothing
        assert "Plain, seed 2: The model answers" in (tmp_path / "out" / name).read_text()
    (gains,) = markdown_rows(tmp_path / "out", "gains.md")
    cells = {(row["method"], row["seed"]): row for row in csv_rows(tmp_path / "out")}
    for title, column in (("Clean%", "clean"), ("WordNet-Swap Aua%", "aua")):
        by_seed = [
            float(cells["flooding", s][column]) - float(cells["plain", s][column]) for s in "23"
        ]
        assert any(by_seed)
        assert float(gains[title].split()[0]) == pytest.approx(sum(by_seed) / 2, abs=0.06)
        assert gains[title].endswith(f" {sum(gain > 0 for gain in by_seed)}/2")


@pytest.mark.parametrize(("win", "loss"), [(0.01, 0.01), (0.05, 0.0), (0.1, 0.05), (0.2, 0.4)])
def test_the_paired_interval_covers_95_percent_and_is_not_much_wider(win, loss):
    size, covered, width = 40, 0.0, 0.0
    for wins, differing in itertools.combinations_with_replacement(range(size + 1), 2):
        counts = [wins, differing - wins, size - differing]
        chance = stats.multinomial.pmf(counts, size, [win, loss, 1 - win - loss])
        found = paired_difference([[1] * counts[0] + [-1] * counts[1] + [0] * counts[2]])
        covered += chance * (found["low"] <= 100 * (win - loss) <= found["high"])
        width += chance * (found["high"] - found["low"]) / 100
    assert covered > 0.94
    assert width < 3.92 * math.sqrt((win + loss - (win - loss) ** 2 + 2 / size) / size)


def test_a_folder_of_other_things_is_refused(table):
    assert "neither empty nor a table's" in table("--datasets sst2 --output data", fails=True)


def test_the_default_grid_is_the_papers(tmp_path):
    plans = {plan.source.dataset: plan for plan in table_plans(TABLE.parse({}), tmp_path)}
    assert list(plans) == ["imdb", "ag_news", "sst2", "qnli", "mrpc"]
    runs, sst2 = {name: list(plan.runs().values()) for name, plan in plans.items()}, plans["sst2"]
    assert [(run.method, run.applicable().get("adv_steps", 0)) for run in runs["imdb"]] == [
        *(("plain", 0), ("pgd", 10), ("freelb", 5), ("tavat", 5), ("infobert", 2), ("flooding", 0))
    ]
    assert {(run.model, run.epochs, run.batch_size) for run in runs["imdb"]} == {
        ("google-bert/bert-base-uncased", 10, 16)
    }
    assert [own[-1].level for own in runs.values()] == [0.02, None, 0.1, 0.036, None]
    assert runs["mrpc"][-1].method == "flooding-x-two-runs"
    assert [a.attack for a in sst2.attacks] == ["textfooler", "bert-attack", "textbugger"]
    assert {(attack.shuffle, attack.candidates) for attack in sst2.attacks} == {(False, 48)}
    limits = {"examples": 1000, "column": "both", "use_version": 4}
    assert limits.items() <= sst2.parsed.defaults.items()
    (own,) = table_plans(TABLE.parse({"datasets": ["sst2"], "adv_steps": 4}), tmp_path)
    assert list(own.runs().values())[1].adv_steps == 4


def test_a_table_takes_edits_and_several_levels(table, tmp_path):
    flags = "--datasets sst2 --methods plain pgd --attacks one-typo --edits 0.5 --levels"
    assert "table takes --levels as numbers" in table(f"{flags} auto", fails=True)
    table(f"{flags} 2 0.9")
    titles = ["Plain", "Flooding at 0.9", "Flooding at 2.0", "Training on edits", "PGD with edits"]
    assert [row["Method"] for row in markdown_rows(tmp_path / "out")] == titles
    assert len(markdown_rows(tmp_path / "out", "gains.md")) == 4
    levels = {row["method"]: row["flood_level"] for row in csv_rows(tmp_path / "out")}
    assert (levels["flooding-0.9"], levels["flooding-2.0"], levels["plain+edits"]) == (
        "0.9",
        "2.0",
        "",
    )


def test_the_papers_preset_trains_on_all_rows_and_attacks_the_first(table, tmp_path):
    (tmp_path / "data/imdb").mkdir()
    for name, count in (("train", 20), ("test", 10)):
        write_rows(tmp_path / f"data/imdb/{name}.csv", count, seed=count)
    table("--preset paper --datasets imdb sst2 --methods plain --attacks char-edit --epochs 1")
    run = json.loads((tmp_path / "out/imdb/plain-seed42/model/settings.json").read_text())
    assert [split["rows"] for split in run["data"].values()] == [20, 10]
    records = (tmp_path / "out/sst2/plain-seed42/char-edit/examples.jsonl").read_text()
    assert [json.loads(line)["row"] for line in records.splitlines()] == [2, 3, 4, 5, 6, 7]


def test_latex_and_markdown_run_no_command():
    assert _pages.as_latex(r"\input{x} 5%") == r"\textbackslash{}input\{x\} 5\%"
    assert _pages.as_markdown("[a](b)\n<i>") == r"\[a\](b) \<i\>"
