"""What else may go on during a block: copies, other monitors and threads, and very many classes."""

import copy
import io
import re
import threading
from pathlib import Path

import pytest
import torch
from torch import nn

import floodingx_ext
from floodingx_ext import AccordanceMonitor
from floodingx_ext._monitor import collector, private
from tests.models import assert_same_grads, loss_of, make_batch, make_model
from tests.monitor.helpers import check, classify
from tests.monitor.test_loops import LABELS, expected, near, watch


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_from_inside_the_block_is_a_plain_model(duplicate):
    model, batch = make_model(), make_batch(LABELS)
    monitor = AccordanceMonitor(model)
    with monitor(LABELS):
        copies = [duplicate(model)]
        loss = loss_of(model)(batch)
        copies.append(duplicate(model))
        loss.backward()
    for own in copies:
        assert not any(m._forward_hooks or m._forward_pre_hooks for m in own.modules())
        loss_of(own)(batch).backward()
        assert_same_grads(own, model)
    assert monitor.metrics()["accordance"] == near(expected(model, batch))


def test_two_monitors_are_refused_at_once_and_can_take_turns():
    model, batch = make_model(), make_batch(LABELS)
    monitors, labels = [AccordanceMonitor(model) for _ in range(2)], [LABELS, [0, 1] * 4]
    with pytest.raises(RuntimeError, match="take turns"), monitors[0](LABELS), monitors[1](LABELS):
        pass
    for step in range(4):
        model.zero_grad()
        with monitors[step % 2](labels[step % 2]):
            loss_of(model)(batch).backward()
    assert monitors[0].metrics()["accordance"] == near(expected(model, batch))
    assert monitors[1].metrics()["measured_steps"] == 2


@pytest.mark.slow
def test_blocks_that_overlap_in_two_threads_leave_the_compiler_on():
    torch._dynamo.reset()
    models, batch = [make_model(), make_model(seed=1)], make_batch(LABELS)
    monitors = list(map(AccordanceMonitor, models))
    has_begun, may_end, graphs = threading.Event(), threading.Event(), []

    def second():
        with monitors[1](LABELS):
            has_begun.set()
            may_end.wait(60)
            loss_of(models[1])(batch).backward()

    thread = threading.Thread(target=second)
    with monitors[0](LABELS):
        thread.start()
        has_begun.wait(60)
        loss_of(models[0])(batch).backward()
    may_end.set()
    thread.join()
    for model, monitor in zip(models, monitors, strict=True):
        assert monitor.metrics()["accordance"] == near(expected(model, batch))
    torch.compile(lambda x: x + 1, backend=lambda graph, _: graphs.append(1) or graph)(batch[0])
    assert graphs


MANY_CLASSES = {
    "words": lambda: (nn.Embedding(3000, 2), torch.randint(3000, (40, 80))),
    "convolution": lambda: (nn.Conv1d(60, 60, 3), torch.randn(40, 60, 3).double()),
    "wide layer": lambda: (nn.Linear(600, 20), torch.randn(40, 1, 600).double()),
}


@pytest.mark.parametrize("name", MANY_CLASSES)
def test_parts_for_many_classes_come_in_bounded_blocks(monkeypatch, name):
    monkeypatch.setattr(collector, "_MOST_BYTES", limit := 100_000)
    monkeypatch.setattr(floodingx_ext._monitor.outer_products, "_MOST_ITEMS", 0)
    blocks, add_block = [], collector.Collector.add_block
    monkeypatch.setattr(
        collector.Collector,
        "add_block",
        lambda own, key, parts: (
            blocks.append(sum(p.nbytes for p in parts)),
            add_block(own, key, parts),
        ),
    )
    (layer, x), labels = MANY_CLASSES[name](), torch.arange(40)
    check(layer.double(), classify(x, labels=labels % 20), labels)
    assert len(blocks) > 5
    assert max(blocks) <= 2 * limit  # the limit counts float32


def test_each_private_name_of_torch_is_guarded(monkeypatch):
    folder = Path(floodingx_ext.__file__).parent / "_monitor"
    source = "\n".join(path.read_text() for path in folder.glob("*.py"))
    ours = set(re.findall(r"(?:self\.|def |class |floodingx_ext\.)(_\w+)", source))
    used = set(re.findall(r"[\w\])]\.(_[A-Za-z]\w*)", source)) - ours
    guarded = {name for _, names in private.owners() for name in names}
    assert used - guarded - {"_C", "_dynamo", "_python_dispatch", "_replace"} == {
        name for name in used if name.startswith("_saved_")
    }
    model = make_model()
    monkeypatch.delattr(torch._C, "_DisableAutocast")
    with pytest.raises(ImportError, match=r"relies on torch\._C\._DisableAutocast"):
        watch(AccordanceMonitor(model), model, make_batch(LABELS))
