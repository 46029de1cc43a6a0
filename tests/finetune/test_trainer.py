"""FloodingTrainer on a real Trainer and a small BERT built from its config."""

import sys

import pytest
import torch

from floodingx_ext import flood, probe_accordance
from tests.training.test_flooding import script_probes
from tests.training.test_processes import launch

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")
from floodingx_ext.finetune import FloodingTrainer  # noqa: E402

pytestmark = pytest.mark.slow
RATE = 0.5


def make_bert(dropout=0.0):
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=20,
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        intermediate_size=8,
        initializer_range=0.5,
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=dropout,
    )
    return transformers.BertForSequenceClassification(config)


def make_rows(count):
    ids = torch.randint(20, (count, 5), generator=torch.Generator().manual_seed(1))
    return [{"input_ids": row, "label": i % 2, "note": "unused"} for i, row in enumerate(ids)]


def make_trainer(folder, level, rows, dropout=0.0, flooding=None, **arguments):
    arguments = {
        "optim": "sgd",
        "learning_rate": RATE,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "logging_steps": 1,
        "save_strategy": "no",
        **arguments,
    }
    arguments = transformers.TrainingArguments(
        str(folder), use_cpu=True, report_to=[], disable_tqdm=True, **arguments
    )
    model, options = make_bert(dropout), flooding or {}
    return FloodingTrainer(model, arguments, train_dataset=rows, flood_level=level, **options)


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


@pytest.mark.parametrize("side", [-1, 1])
@pytest.mark.parametrize(("size", "accumulation"), [(8, 1), (2, 4), (3, 3)])
def test_a_step_floods_by_the_whole_batchs_mean(tmp_path, side, size, accumulation):
    arguments = {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulation}
    check_one_step(tmp_path, side, make_rows(8), **arguments)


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
    script_probes(monkeypatch, readings)
    unbroken = make_trainer(tmp_path, "auto", make_rows(64), 0.1, **arguments)
    unbroken.train()
    assert any(entry.get("reversed_share") for entry in unbroken.state.log_history)

    script_probes(monkeypatch, readings[checkpoint // 2 :])
    resumed = make_trainer(tmp_path / "again", "auto", make_rows(64), 0.1, **arguments)
    resumed.train(resume_from_checkpoint=str(tmp_path / f"checkpoint-{checkpoint}"))
    assert resumed.flooding.search.result() == unbroken.flooding.search.result()
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict())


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
    searching = make_trainer(sys.argv[1], "auto", make_rows(64), num_train_epochs=1)
    searching.train()
    assert len(searching.flooding.search.result().history) == 4
    torch.distributed.barrier()
    print("rank passed")
