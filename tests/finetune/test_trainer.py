"""FloodingTrainer on a real Trainer and a small BERT built from its config."""

import sys
import warnings

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from floodingx_ext import flood, probe_accordance
from tests.losses import LOSSES, generated_losses, per_row
from tests.models import make_bert
from tests.training.test_flooding import script_probes
from tests.training.test_processes import launch, leave

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")
from floodingx_ext.finetune import FloodingTrainer  # noqa: E402
from floodingx_ext.finetune._trainer import _shared_among_replicas  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:FloodingTrainer takes the mean")]
RATE = 0.5


def make_rows(count):
    ids = torch.randint(20, (count, 5), generator=torch.Generator().manual_seed(1))
    return [{"input_ids": row, "label": i % 2, "note": "unused"} for i, row in enumerate(ids)]


def make_trainer(
    folder, level, rows, dropout=0.0, flooding=None, kind=FloodingTrainer, **arguments
):
    arguments = {
        "optim": "sgd",
        "learning_rate": RATE,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        **arguments,
    }
    arguments = transformers.TrainingArguments(
        str(folder), use_cpu=True, disable_tqdm=True, **arguments
    )
    model, options = make_bert(dropout), flooding or {}
    return kind(model, arguments, train_dataset=rows, flood_level=level, **options)


def whole_batch_loss(model, rows):
    ids = torch.stack([row["input_ids"] for row in rows])
    return model(ids, labels=torch.tensor([row["label"] for row in rows])).loss


def check_one_step(folder, side, rows, **arguments):
    model = make_bert()
    loss = whole_batch_loss(model, rows)
    level = loss.item() + side * 1e-3
    flood(loss, level).backward()
    torch.optim.SGD(model.parameters(), RATE).step()

    trainer = make_trainer(folder, level, rows, max_steps=1, **arguments)
    trainer.train()
    torch.testing.assert_close(trainer.model.state_dict(), model.state_dict())
    logged = trainer.state.log_history[0]
    assert logged["loss"] == pytest.approx(loss.item(), abs=1e-4)
    assert logged["flooded_loss"] == pytest.approx(flood(loss, level).item())
    assert (logged["reversed_share"], logged["flood_level"]) == (side > 0, level)


def test_a_parameter_that_only_the_optimizer_holds_is_reversed_too(tmp_path):
    scale, rows = torch.ones((), requires_grad=True), make_rows(4)

    class Scaled(FloodingTrainer):
        def compute_loss(self, *args, **kwargs):
            return scale * super().compute_loss(*args, **kwargs)

    trainer = make_trainer(tmp_path, 9.0, rows, kind=Scaled, max_steps=1)
    trainer.optimizer = torch.optim.SGD([*trainer.model.parameters(), scale], RATE)
    trainer.train()
    assert scale.item() == pytest.approx(1 + RATE * whole_batch_loss(make_bert(), rows).item())


@pytest.mark.parametrize("side", [-1, 1])
@pytest.mark.parametrize(("size", "accumulation"), [(8, 1), (2, 4), (4, 3)])
def test_a_step_floods_by_the_whole_batchs_mean(tmp_path, side, size, accumulation):
    arguments = {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulation}
    check_one_step(tmp_path, side, make_rows(8), **arguments)


def own_loss_trainer(loss_of, kind=FloodingTrainer):
    """It reads the rows in order. A ``loss_of`` of None divides by the count of items."""

    class Own(kind):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            logits = model(inputs["input_ids"]).logits
            if loss_of is None:
                return per_row(logits, inputs["labels"]).sum() / num_items_in_batch
            return loss_of(logits, inputs["labels"], 1.0 + inputs["input_ids"][:, 0])

        def _get_train_sampler(self, *_):
            return range(len(self.train_dataset))

    return Own


def over_the_labelled_rows(z, y, w):
    return per_row(z, y).sum() / (y >= 0).sum().clamp(min=1)


def balanced(z, y, w):
    counts = y.clamp(min=0).bincount(minlength=3).clamp(min=1)
    return torch.nn.functional.cross_entropy(z, y, 1 / counts.to(z))


def check_any_loss(folder, loss_of, labels, size, side, ranks=1):
    """Compare with a plain loop that accumulates, in float64."""
    rows = [row | {"label": y} for row, y in zip(make_rows(len(labels)), labels, strict=True)]
    model, ids = make_bert().double(), torch.stack([row["input_ids"] for row in rows])
    parts = zip(ids.split(size), torch.tensor(labels).split(size), strict=True)
    plain = loss_of or over_the_labelled_rows
    loss = torch.stack([plain(model(x).logits, y, 1.0 + x[:, 0].double()) for x, y in parts]).mean()
    if not (loss.isfinite() and loss >= 0):
        assume(False)
    level = max(loss.item() * (1 + side * 1e-3), 0)
    flood(loss, level).backward()
    torch.optim.SGD(model.parameters(), RATE).step()

    arguments = {"per_device_train_batch_size": size, "max_steps": 1}
    arguments["gradient_accumulation_steps"] = -(-len(rows) // size // ranks)
    trainer = make_trainer(folder, level, rows, kind=own_loss_trainer(loss_of), **arguments)
    trainer.model.double()
    trainer.train()
    torch.testing.assert_close(trainer.model.state_dict(), model.state_dict(), atol=1e-4, rtol=1e-4)
    assert trainer.state.log_history[0]["raw_loss"] == pytest.approx(loss.item())


@settings(max_examples=50)
@given(
    st.sampled_from([*LOSSES.values(), balanced, None]) | generated_losses(),
    st.lists(st.sampled_from([0, 1, 2, -100]), min_size=1, max_size=17),
    st.integers(1, 8),
    st.sampled_from([-1, 1]),
)
def test_any_loss_gives_the_plain_flooded_step(tmp_path_factory, loss_of, labels, size, side):
    check_any_loss(tmp_path_factory.getbasetemp(), loss_of, labels, size, side)


@pytest.mark.parametrize("loss_of", [balanced, None])
def test_micro_batches_of_unlike_classes_and_sizes_count_alike(tmp_path, loss_of):
    check_any_loss(tmp_path, loss_of, [0, 0, 0, 1, 1, 2, 1, -100, 2], 4, 1)


def test_the_item_count_leaves_out_ignored_labels_whatever_the_model_accepts(tmp_path):
    rows = [row | {"label": y} for row, y in zip(make_rows(2), (0, -100), strict=True)]
    trainer = make_trainer(tmp_path, 0.1, rows, kind=own_loss_trainer(None), max_steps=1)
    trainer.model_accepts_loss_kwargs = False
    trainer.train()
    expected = whole_batch_loss(make_bert(), rows).item()
    assert trainer.state.log_history[0]["raw_loss"] == pytest.approx(expected)


@pytest.mark.parametrize("side", [-1, 1])
def test_a_compute_loss_func_gets_the_items_of_the_whole_step(tmp_path, side):
    def loss_func(outputs, labels, num_items_in_batch):
        return per_row(outputs.logits, labels).sum() / num_items_in_batch

    arguments = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 3}
    check_one_step(
        tmp_path, side, make_rows(8), flooding={"compute_loss_func": loss_func}, **arguments
    )


def test_under_data_parallel_a_subclass_divides_by_all_items(tmp_path):
    rows = make_rows(8)
    trainer = make_trainer(tmp_path, 0.1, rows, kind=own_loss_trainer(None), max_steps=1)
    trainer.args._n_gpu = 2
    trainer.train()
    expected = whole_batch_loss(make_bert(), rows).item()
    assert trainer.state.log_history[0]["raw_loss"] == pytest.approx(expected)


def test_each_replica_of_data_parallel_divides_by_its_share_of_the_items():
    class Replicas(torch.nn.DataParallel):
        def forward(self, terms, num_items_in_batch):
            return terms.view(2, -1).sum(1) / num_items_in_batch[:, 0]

    model, terms = Replicas(make_bert()), torch.arange(6.0)
    model.device_ids = [0, 1]
    with _shared_among_replicas(model):
        assert model(terms, num_items_in_batch=torch.tensor(6)).mean() == terms.mean()


def test_a_trainer_that_has_renamed_what_we_set_is_refused(tmp_path):
    trainer = make_trainer(tmp_path, 0.1, make_rows(8), max_steps=1)
    vars(trainer.args).pop("_n_gpu")
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(transformers.TrainingArguments, "_n_gpu", raising=False)
        with pytest.raises(ImportError, match=r"relies on TrainingArguments\._n_gpu"):
            trainer._probe_loss(trainer.data_collator(make_rows(2)))
        patch.delattr(transformers.Trainer, "_get_num_items_in_batch")
        with pytest.raises(ImportError, match="_get_num_items_in_batch"):
            make_trainer(tmp_path, 0.1, make_rows(8))


@pytest.mark.parametrize("level", ["auto", 0.0])
def test_a_probe_gives_a_subclass_its_item_count_at_any_level(tmp_path, level):
    own = {"kind": own_loss_trainer(None), "flooding": {"parameters": "classifier"}}
    trainer = make_trainer(tmp_path, level, make_rows(32), max_steps=1, **own)
    trainer.train()
    model = make_bert()
    batches = trainer.flooding._prober.batches
    probe = probe_accordance(model, lambda b: model(**b).loss, batches, parameters="classifier.*")
    assert trainer.flooding.search.result().history[0].accordance == pytest.approx(probe.accordance)


@pytest.mark.parametrize("accepts_count", [False, True])
@pytest.mark.parametrize("accumulation", [1, 4])
def test_it_takes_the_step_of_trainer_with_as_many_calls_or_says_so_once(
    tmp_path, accepts_count, accumulation
):
    def run(kind, **options):
        arguments = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": accumulation}
        given = make_trainer(tmp_path, 0.0, [], 0.1, max_steps=2, **arguments)
        trainer, calls = kind(given.model, given.args, train_dataset=make_rows(16), **options), []
        trainer.model_accepts_loss_kwargs = accepts_count
        if accepts_count and transformers.__version__ < "5":  # its BERT takes no further keyword
            trainer.model.register_forward_pre_hook(
                lambda _, args, given: (args, {k: given[k] for k in ("input_ids", "labels")}),
                with_kwargs=True,
            )
        trainer.model.register_forward_pre_hook(lambda *_: calls.append(1))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trainer.train()
        said = [str(w.message) for w in caught if "FloodingTrainer" in str(w.message)]
        return trainer, len(calls), said

    ours, our_calls, said = run(FloodingTrainer, flood_level=0.0)
    stock, stock_calls, _ = run(transformers.Trainer)
    assert our_calls == stock_calls
    if accepts_count and accumulation > 1:
        assert ["4 times as large" in message for message in said] == [True]
        first, stock_first = (trainer.state.log_history[0]["loss"] for trainer in (ours, stock))
        assert stock_first == pytest.approx(4 * first, abs=1e-3)
    else:
        assert not said
        torch.testing.assert_close(
            ours.model.state_dict(), stock.model.state_dict(), atol=0, rtol=0
        )


def test_the_probe_follows_a_smaller_batch_size_and_reaches_tensorboard(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    rows = [row | {"label": int(i == 0)} for i, row in enumerate(make_rows(16))]
    arguments = {"auto_find_batch_size": True, "report_to": ["tensorboard"], "max_steps": 2}
    trainer = make_trainer(tmp_path, "auto", rows, **arguments)

    def fill_memory(_, __, inputs):
        if len(inputs["input_ids"]) > 5:
            raise RuntimeError("CUDA out of memory.")

    trainer.model.register_forward_pre_hook(fill_memory, with_kwargs=True)
    trainer.train()
    readings = [reading.accordance for reading in trainer.flooding.search.result().history]
    logged = events.EventAccumulator(str(max(tmp_path.rglob("events.*")))).Reload()
    assert [event.value for event in logged.Scalars("train/accordance")] == pytest.approx(readings)
    assert len(readings) == 2


def test_auto_probes_the_model_and_logs_it(tmp_path):
    trainer = make_trainer(tmp_path, "auto", make_rows(64), 0.1, num_train_epochs=1)
    trainer.train()
    history = trainer.flooding.search.result().history
    assert [reading.step for reading in history] == [2, 4, 6, 8]
    assert trainer.state.log_history[1]["accordance"] == history[0].accordance

    # The first reading is taken before the second step, so at the weights after one.
    short = make_trainer(tmp_path, 0.0, make_rows(64), 0.1, max_steps=1)
    short.train()
    probe = probe_accordance(
        short.model, lambda b: short.model(**b).loss, trainer.flooding._prober.batches
    )
    assert history[0].accordance == pytest.approx(probe.accordance, abs=1e-6)


@pytest.mark.parametrize("checkpoint", [4, 12])
def test_auto_survives_resuming(tmp_path, monkeypatch, checkpoint):
    readings = [-0.8, -0.2, 0.1, 0.3, 0.4]
    arguments = {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 4}
    arguments["flooding"] = {"threshold": 0}  # under which these readings alone give a level
    script_probes(monkeypatch, readings)
    unbroken = make_trainer(tmp_path, "auto", make_rows(64), 0.1, **arguments)
    unbroken.train()
    assert any(entry.get("reversed_share") for entry in unbroken.state.log_history)

    script_probes(monkeypatch, readings[checkpoint // 2 :])
    resumed = make_trainer(tmp_path / "again", "auto", make_rows(64), 0.1, **arguments)
    resumed.train(resume_from_checkpoint=str(tmp_path / f"checkpoint-{checkpoint}"))
    assert resumed.flooding.search.result() == unbroken.flooding.search.result()
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict())


@pytest.mark.parametrize(
    ("level", "cause"), [("auto", "has not learned"), (1e-9, "never fell below"), (9, ""), (0, "")]
)
def test_a_run_that_ends_unflooded_says_so(tmp_path, recwarn, level, cause):
    make_trainer(tmp_path, level, make_rows(64), num_train_epochs=1, learning_rate=1e-6).train()
    said = [str(each.message) for each in recwarn if "never flooded" in str(each.message)]
    assert [cause in message for message in said] == ([True] if cause else [])


def test_a_bad_level_is_refused_at_once(tmp_path):
    with pytest.raises(ValueError, match='flood_level must be a number or "auto"'):
        make_trainer(tmp_path, "0.1", make_rows(8))


def test_on_two_processes(tmp_path):
    result = launch(__name__, tmp_path)
    assert result.stdout.count("rank passed") == 2, result.stderr


if __name__ == "__main__":
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    for offset in (-1, 1):
        check_one_step(sys.argv[1], offset, make_rows(8), **options)
    for loss in (LOSSES["class weights"], None):
        check_any_loss(sys.argv[1], loss, [0, 1, 1, -100, 0, 0, 0, 1], 2, 1, ranks=2)
    searching = make_trainer(sys.argv[1], "auto", make_rows(64), num_train_epochs=1)
    searching.train()
    assert len(searching.flooding.search.result().history) == 4
    print("rank passed")
    leave()
