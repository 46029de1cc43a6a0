"""Flooding under Lightning and Accelerate, against plain loops."""

import os

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from floodingx_ext import flood, probe_accordance
from tests.models import loss_of, make_batch, make_model
from tests.reference import ROOT, run_python
from tests.training.test_flooding import script_probes

lightning = pytest.importorskip("lightning")
from safetensors.torch import load_file  # noqa: E402
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator  # noqa: E402

from floodingx_ext.lightning import FloodingCallback  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::lightning")]


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = make_model()

    def training_step(self, batch):
        return loss_of(self.model)(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5)


def rows(count):
    torch.manual_seed(3)
    return make_batch([0, 1, 2, 0] * (count // 4))


def fit(folder, callback, count, resume=None, others=(), **options):
    options = {"logger": False, "enable_checkpointing": False, "accelerator": "cpu", **options}
    quiet = {"enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        default_root_dir=folder, callbacks=[callback, *others], **quiet, **options
    )
    module = Module()
    trainer.fit(module, DataLoader(TensorDataset(*rows(count)), 4), ckpt_path=resume)
    return trainer, module.model


def scalars(folder, name):
    return [event.value for event in EventAccumulator(str(folder)).Reload().Scalars(name)]


@pytest.mark.parametrize("side", [-1, 1])
@pytest.mark.parametrize("is_scaled", [False, True])
def test_lightning_takes_one_sign_for_an_accumulated_step(tmp_path, side, is_scaled):
    plain = make_model()
    loss = loss_of(plain)(rows(12))
    level = loss.item() + side * 5e-3
    flood(loss, level).backward()
    torch.optim.SGD(plain.parameters(), 0.5).step()
    plugins = []
    if is_scaled:
        scaler = torch.amp.GradScaler("cpu", init_scale=64)
        plugins = [lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)]
    options = {"max_steps": 1, "accumulate_grad_batches": 3, "plugins": plugins}
    _, model = fit(tmp_path, FloodingCallback(level), 12, **options)
    tolerance = 2e-3 if is_scaled else 1e-6
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), atol=tolerance, rtol=0)


def test_lightning_reverses_a_parameter_that_only_the_optimizer_holds(tmp_path, monkeypatch):
    scale, plain, expected = (
        torch.ones(1, requires_grad=True),
        make_model(),
        torch.ones(1, requires_grad=True),
    )
    monkeypatch.setattr(
        Module, "training_step", lambda self, batch: loss_of(self.model)(batch) * scale
    )
    monkeypatch.setattr(
        Module,
        "configure_optimizers",
        lambda self: torch.optim.SGD([*self.parameters(), scale], 0.5),
    )
    (-loss_of(plain)(rows(4)) * expected).backward()
    torch.optim.SGD([*plain.parameters(), expected], 0.5).step()
    _, model = fit(tmp_path, FloodingCallback(9.0), 4, max_steps=1)
    torch.testing.assert_close([*model.parameters(), scale], [*plain.parameters(), expected])


def auto(**options):
    return FloodingCallback(
        "auto", loss_fn=lambda module, batch: loss_of(module.model)(batch), **options
    )


@pytest.mark.parametrize(
    ("level", "cause"), [("auto", "has not learned"), (1e-9, "never fell below"), (9, ""), (0, "")]
)
def test_a_lightning_run_that_ends_unflooded_says_so(tmp_path, recwarn, level, cause):
    fit(tmp_path, auto() if level == "auto" else FloodingCallback(level), 32, max_epochs=2)
    said = [str(each.message) for each in recwarn if "never flooded" in str(each.message)]
    assert [cause in message for message in said] == ([True] if cause else [])


def test_lightning_probes_the_model_and_logs_to_tensorboard(tmp_path):
    logger, callback = lightning.pytorch.loggers.TensorBoardLogger(tmp_path), auto()
    options = {"accumulate_grad_batches": 2, "logger": logger, "log_every_n_steps": 1}
    fit(tmp_path, callback, 32, max_epochs=1, **options)
    history, model = callback.flooding.search.result().history, make_model()
    probe = probe_accordance(model, loss_of(model), DataLoader(TensorDataset(*rows(32)), 4))
    assert history[0].accordance == pytest.approx(probe.accordance, abs=1e-6)
    assert len(history) == 4
    assert scalars(logger.log_dir, "accordance") == pytest.approx([r.accordance for r in history])


def test_lightning_probes_four_times_an_epoch_under_scheduled_accumulation(tmp_path):
    scheduler, callback = lightning.pytorch.callbacks.GradientAccumulationScheduler({0: 8}), auto()
    fit(tmp_path, callback, 256, others=[scheduler], max_epochs=2)
    assert [reading.step for reading in callback.flooding.search.result().history] == [
        *range(2, 17, 2)
    ]


@pytest.mark.parametrize("epochs", [1, 2])
def test_lightnings_search_survives_a_checkpoint(tmp_path, monkeypatch, epochs):
    script_probes(monkeypatch, [-0.8, -0.5, -0.2, 0.1, 0.3, 0.4] * 2)
    whole, resumed = auto(threshold=0), auto()
    _, expected = fit(tmp_path, whole, 32, max_epochs=3)
    fit(tmp_path, auto(threshold=0), 32, max_epochs=epochs)[0].save_checkpoint(
        tmp_path / "last.ckpt"
    )
    _, model = fit(tmp_path, resumed, 32, tmp_path / "last.ckpt", max_epochs=3)
    assert resumed.flooding.level == whole.flooding.level > 0
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("name", ["accordance", "raw_loss", "flooded_loss", "reversed_share"])
@pytest.mark.parametrize("level", ["auto", 0.0])
def test_lightnings_callbacks_can_monitor_the_metrics(tmp_path, monkeypatch, name, level):
    script_probes(monkeypatch, [-0.1 * n for n in range(1, 13)])
    callback = FloodingCallback(level, loss_fn=lambda module, batch: loss_of(module.model)(batch))
    stopping = lightning.pytorch.callbacks.EarlyStopping(name, mode="max", patience=1)
    saving = lightning.pytorch.callbacks.ModelCheckpoint(monitor=name, mode="max")
    options = {"others": [stopping, saving], "enable_checkpointing": True, "max_epochs": 3}
    trainer, _ = fit(tmp_path, callback, 32, **options)
    assert trainer.current_epoch == 2
    assert saving.best_model_score == stopping.best_score
    assert name != "accordance" or stopping.best_score.item() == pytest.approx(-0.4)


def test_the_accelerate_example_floods_alike_however_a_step_is_split(tmp_path):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    environment["ACCELERATE_USE_CPU"] = "1"
    two = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    runs = {
        "one": ([], "--level=0.3 --accumulation=1"),
        "split": (two, "--level=0.3"),
        "auto": ([], ""),
    }
    for name, (launcher, flags) in runs.items():
        script = ["examples/accelerate_loop.py", f"--output={tmp_path / name}", *flags.split()]
        result = run_python(*launcher, *script, *["--epochs=8"] * bool(flags), env=environment)
        assert result.returncode == 0, result.stderr
    one, split = (
        load_file(tmp_path / n / "checkpoint/model.safetensors") for n in ("one", "split")
    )
    torch.testing.assert_close(split, one, atol=1e-4, rtol=0)
    assert 0 < scalars(tmp_path / "split/logs", "reversed_share")[-1] < 1
    assert scalars(tmp_path / "auto/logs", "accordance")[0] < 0
    assert "Accordance never turned positive" in result.stdout
