"""The callbacks of Trainer and Lightning, against runs without them and separate passes."""

import pytest
import torch
import torch.nn.functional as F

from tests.finetune.test_trainer import make_bert, make_rows, make_trainer, transformers
from tests.models import make_model
from tests.monitor.helpers import masked_gradients, mean_cosine
from tests.monitor.test_loops import expected, near

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:::lightning", "ignore:FloodingTrainer takes the mean"),
]


class PoppingTrainer(transformers.Trainer):
    def __init__(self, *arguments, flood_level, **options):
        super().__init__(*arguments, **options)

    def compute_loss(self, model, inputs, **_):
        labels = inputs.pop("labels")
        return F.cross_entropy(model(**inputs).logits, labels)


def stock(*arguments, flood_level, **options):
    return transformers.Trainer(*arguments, **options)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (stock, {}),
        (stock, {"bf16": True}),
        (PoppingTrainer, {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 4}),
        (None, {}),
    ],
)
def test_trainer_logs_accordance_and_takes_its_own_steps(tmp_path, monkeypatch, kind, options):
    from floodingx_ext.finetune import AccordanceCallback, FloodingTrainer

    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")  # transformers 4 leaves bf16 in it
    rows, logged = make_rows(8), []
    options = {"max_steps": 2, "kind": kind or FloodingTrainer, **options}
    plain, trainer = (make_trainer(tmp_path, 0.0, rows, **options) for _ in range(2))

    class Logger(transformers.TrainerCallback):
        def on_log(self, *_, logs, **__):
            logged.append(dict(logs))

    trainer.add_callback(Logger())
    trainer.add_callback(AccordanceCallback(trainer, groups="layers", class_pairs=True))
    plain.train(), trainer.train()
    tolerance = 0.03 if "bf16" in options else 1e-5
    states = (own.model.state_dict() for own in (trainer, plain))
    torch.testing.assert_close(*states, rtol=0, atol=3 * tolerance)
    model, labels = make_bert(), torch.tensor([row["label"] for row in rows])
    output = model(torch.stack([row["input_ids"] for row in rows]), labels=labels)
    wanted = mean_cosine(masked_gradients(model, [output.logits], output.loss, labels))
    prefix = "" if kind else "monitor/"
    assert logged[0][f"{prefix}accordance"] == near(wanted, tolerance)
    pairs = [value for name, value in logged[0].items() if name.startswith(f"{prefix}pair/")]
    assert sum(pairs) / len(pairs) == near(wanted, tolerance)
    assert f"{prefix}accordance/bert.encoder.layer.0" in trainer.state.log_history[1]
    assert "training_step" not in vars(trainer)


@pytest.mark.parametrize("accumulation", [1, 3])
def test_lightning_logs_accordance_and_takes_its_own_steps(tmp_path, accumulation):
    from tests.training.test_frameworks import fit, lightning, rows, scalars  # isort: skip
    from floodingx_ext.lightning import AccordanceCallback

    options = {"max_epochs": 3, "accumulate_grad_batches": accumulation, "log_every_n_steps": 1}
    _, plain = fit(tmp_path, lightning.Callback(), 12, **options)
    stopping = lightning.pytorch.callbacks.EarlyStopping("accordance", patience=9)
    trainer, model = fit(
        tmp_path, AccordanceCallback(), 12, others=[stopping], logger=True, **options
    )
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    values = scalars(trainer.logger.log_dir, "accordance")
    assert len(values) == 9 // accumulation
    assert values[0] == near(expected(make_model(), [t[: 4 * accumulation] for t in rows(12)]))


def test_a_failed_lightning_step_ends_the_block(tmp_path, monkeypatch):
    from tests.training.test_frameworks import Module, fit  # isort: skip
    from floodingx_ext.lightning import AccordanceCallback

    monkeypatch.setattr(Module, "training_step", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fit(tmp_path, AccordanceCallback(), 12, max_steps=1)
    assert not torch.overrides.has_torch_function((torch.ones(1),))
