"""The Python blocks of the manual run, given the names that their text takes for granted."""

import functools
import importlib.util

import pytest
import torch
import torch.nn.functional as F

import floodingx_ext
from examples.pcgrad import pcgrad_weights
from tests.device.helpers import readme_blocks
from tests.models import loss_of, make_batch, make_bert, make_model

BLOCKS = {
    f"{page}-{number}": block
    for page in ("monitor", "api", "flood-level")
    for number, block in enumerate(readme_blocks("python", f"docs/{page}.md"))
}


def of_a_plain_loop():
    model, loader = make_model(), [make_batch([0, 1, 2, 1]) for _ in range(4)]
    (x, y), parameters, loss_fn = loader[0], [*model.parameters()], loss_of(model)
    losses, criterion = [*map(loss_fn, loader[:2])], F.cross_entropy
    grads = [torch.autograd.grad(loss, parameters, retain_graph=True) for loss in losses]
    labels = ids = classes = [0, 1]
    batches = micro_batches = domains = loader[:2]
    optimizer, scaler = torch.optim.SGD(parameters, 0.1), torch.amp.GradScaler("cpu")
    flooding, tracker = floodingx_ext.Flooding(model, 0.1), floodingx_ext.AccordanceTracker()
    return locals() | {"loss_for": lambda label: criterion(model(x[y == label]), y[y == label])}


def of_a_transformer(folder):
    transformers, model = pytest.importorskip("transformers"), make_bert()
    dataset = [{"input_ids": torch.randint(1, 20, (4,)), "labels": row % 3} for row in range(24)]
    loader = batches = torch.utils.data.DataLoader(dataset, 6)
    options = {"max_steps": 2, "use_cpu": True, "report_to": [], "save_strategy": "no"}
    args = transformers.TrainingArguments(folder, disable_tqdm=True, **options)
    trainer = transformers.Trainer(model, args, train_dataset=dataset)
    return locals() | {"loss_fn": lambda batch: model(**batch).loss}


def of_lightning(model):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    module = Module()
    module.model = model
    return {"lightning": lightning, "module": module}


@pytest.mark.filterwarnings("ignore:::lightning")
@pytest.mark.parametrize("title", BLOCKS)
def test_a_block_runs(title, tmp_path, monkeypatch):
    block, names = BLOCKS[title], {**vars(floodingx_ext), **globals(), **of_a_plain_loop()}
    if "plot(" in block and not importlib.util.find_spec("matplotlib"):
        pytest.skip("matplotlib is not installed")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    if any(word in block for word in ("rainer", "bert.")):
        names |= of_a_transformer(tmp_path)
    if "lightning" in block:
        names |= of_lightning(names["model"])
        short = functools.partial(names["lightning"].Trainer, max_steps=2, accelerator="cpu")
        monkeypatch.setattr(names["lightning"], "Trainer", short)
    if "unscale_" in block:
        names["scaler"].scale(mean_loss := names["losses"][0]).backward()
        names["mean_loss"] = mean_loss
    if "% 200" in block:
        names["loader"] = names["loader"] * 50
    before = torch.nn.utils.parameters_to_vector(names["model"].parameters())
    exec(block, names | {"pcgrad_weights": pcgrad_weights})
    after = torch.nn.utils.parameters_to_vector(names["model"].parameters())
    assert after.equal(before) != any(word in block for word in (".step(", ".train(", ".fit("))


def test_the_trackers_loop_runs_when_few_steps_are_measured():
    (block,) = (own for own in BLOCKS.values() if "if monitor.labels" in own)
    names = {**vars(floodingx_ext), **of_a_plain_loop()}
    names["loader"] = names["loader"] * 3
    exec(block.replace("keep_gradients=True", "keep_gradients=True, every=10"), names)
    assert names["tracker"].batches == 2
