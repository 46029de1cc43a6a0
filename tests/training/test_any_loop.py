"""The probe and ``Flooding`` beside real loaders, batches, models and numbers of classes."""

import collections
import dataclasses
import itertools
import math
import statistics
import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from floodingx_ext import (
    AccordanceTracker,
    Flooding,
    LevelSearch,
    class_gradients,
    probe_accordance,
)
from floodingx_ext._probe import probe as probe_module
from tests import reference
from tests.models import loss_of, make_batch, make_model, rows_loss
from tests.training.test_probe import LABELS, stored_accordance


class Augmented(Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, row):
        return torch.randn(6) + row, row % 3


@pytest.mark.slow
@pytest.mark.parametrize("own_generator", [False, True])
def test_a_loader_and_its_persistent_workers_stay_as_they_were(own_generator):
    model = make_model()

    def epochs(meddle):
        torch.manual_seed(1)
        generator = torch.Generator().manual_seed(2) if own_generator else None
        options = {"num_workers": 1, "persistent_workers": True, "generator": generator}
        loader, seen = DataLoader(Augmented(), 2, shuffle=True, **options), []
        meddle(loader)
        for step, batch in enumerate(itertools.chain(loader, loader)):
            seen.append(batch[0].tolist())
            if step == 5:
                meddle(loader)
        return seen

    def meddle(loader):
        Flooding(model, "auto", loss_fn=loss_of(model), batches=loader)
        probe_accordance(model, loss_of(model), loader)

    assert epochs(meddle) == epochs(lambda _: None)


@dataclasses.dataclass(frozen=True)
class Record:
    x: torch.Tensor
    labels: torch.Tensor


def test_a_batch_keeps_its_type():
    transformers = pytest.importorskip("transformers")
    model, batches = make_model(), list(map(make_batch, LABELS))
    forms = [
        (
            lambda x, y: transformers.BatchEncoding({"x": x, "labels": y}),
            lambda b: b.to("cpu").values(),
        ),
        (lambda x, y: collections.defaultdict(list, x=x, label=y), lambda b: b.values()),
        (Record, lambda b: (b.x, b.labels)),
        (lambda x, y: (x, y[:, None].float()), lambda b: (b[0], b[1][:, 0].long())),
    ]
    for pack, unpack in forms:
        packed = [pack(*batch) for batch in batches]

        def loss_fn(batch, kind=type(packed[0]), unpack=unpack):  # noqa: B008
            assert type(batch) is kind
            return loss_of(model)(tuple(unpack(batch)))

        found = probe_accordance(model, loss_fn, packed).accordance
        assert found == pytest.approx(stored_accordance(model, batches), abs=1e-6)
        assert len(next(iter(unpack(packed[0])))) == len(LABELS[0])


@pytest.mark.parametrize("family", ["Bert", "GPT2", "Bart"])
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_gradient_checkpointing_stays_on_with_dropout_off(family, is_reentrant):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 3000, "hidden_size": 16, "num_attention_heads": 2, "pad_token_id": 0}
    sizes |= {"num_hidden_layers": 3, "intermediate_size": 16, "num_labels": 2}
    if family == "Bart":
        sizes |= {"decoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
    config = getattr(transformers, f"{family}Config")(**sizes)
    model = getattr(transformers, f"{family}ForSequenceClassification")(config).train()
    ids = torch.randint(3, 3000, (3, 4, 30)).index_fill(2, torch.tensor([29]), 2)
    batches = [{"input_ids": rows, "labels": torch.arange(4) % 2} for rows in ids]

    def probe():
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: saved.append(t.nbytes) or t, lambda t: t
        ):
            return probe_accordance(model, lambda batch: model(**batch).loss, batches), sum(saved)

    plain, plain_bytes = probe()
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    before = [dict(vars(module)) for module in model.modules()]
    checkpointed, checkpointed_bytes = probe()
    assert checkpointed.accordance == pytest.approx(plain.accordance, abs=1e-6)
    assert checkpointed_bytes < plain_bytes / 3
    assert [vars(module) for module in model.modules()] == before


class Words(nn.Module):
    def __init__(self, classes, is_tied=False):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.is_tied = nn.Embedding(3000, 8, padding_idx=0), is_tied
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(11))
        self.head = nn.Linear(8, classes)

    def forward(self, ids):
        hidden = self.table(ids).mean(1)
        for layer in self.layers:
            hidden = hidden + layer(hidden).tanh()
        return self.head(hidden + self.table.weight[:9].sum(0) if self.is_tied else hidden)


def word_batches(classes, count, rows=6):
    return [(torch.randint(40, (rows, 5)), torch.randint(classes, (rows,))) for _ in range(count)]


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize(("classes", "count"), [(2, 5), (3, 40), (12, 5)])
def test_either_order_gives_the_definition_and_its_error(classes, count, is_tied):
    model = Words(classes, is_tied)
    batches = word_batches(classes, count)
    probe = probe_accordance(model, loss_of(model), iter(batches))
    assert probe.accordance == pytest.approx(stored_accordance(model, batches), abs=1e-6)
    assert not model.table.sparse
    if count == 5:
        left_out = [stored_accordance(model, batches[:i] + batches[i + 1 :]) for i in range(5)]
        jackknife = math.sqrt(4 * statistics.pvariance(left_out))
        assert probe.standard_error == pytest.approx(jackknife, rel=0.1)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_class_by_class_any_scale_serves_and_a_late_nan_drops_its_whole_batch(scale):
    model, batches = make_model(), list(map(make_batch, LABELS))
    batches[3][0][1] = math.nan  # of the last class
    probe = probe_accordance(model, lambda batch: loss_of(model)(batch) * scale, batches)
    assert (probe.batches, probe.skipped) == (4, 1)
    expected = stored_accordance(model, batches[:3] + batches[4:])
    assert probe.accordance == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("classes", "count"), [(2, 40), (30, 4), (30, 40), (5, 9)])
def test_the_gradients_held_at_once_stay_within_the_bound(monkeypatch, classes, count):
    model, alive, most = Words(classes), weakref.WeakSet(), []
    take, add = probe_module.gradient_of, probe_module.Tally._add

    def counted_take(*arguments):
        gradient = take(*arguments)
        alive.add(gradient[-1])
        return gradient

    def counted_add(tally, *arguments):
        add(tally, *arguments)
        most.append(len(alive) + len(tally._sums) + (tally._running is not None))

    monkeypatch.setattr(probe_module, "gradient_of", counted_take)
    monkeypatch.setattr(probe_module.Tally, "_add", counted_add)
    probe_accordance(model, loss_of(model), word_batches(classes, count, 12), parameters="head")
    assert max(most) <= min(2 * classes, count) + 2


def test_pairs_of_classes_and_groups_follow_the_definition(tmp_path):
    model = Words(4)
    batches = word_batches(4, 5)
    probe = probe_accordance(model, loss_of(model), batches, class_pairs=True, groups="layers")
    assert list(probe.groups) == ["table", *(f"layers.{n}" for n in range(11)), "head"]
    for name, value in probe.groups.items():
        expected = stored_accordance(model, batches, list(model.get_submodule(name).parameters()))
        assert value == pytest.approx(expected, abs=1e-6)
    cells = {
        (c, s): torch.autograd.grad(
            loss_of(model)((x[y == c], y[y == c])), list(model.parameters())
        )
        for s, (x, y) in enumerate(batches)
        for c in y.unique().tolist()
    }
    units = torch.nn.functional.normalize(reference.flatten(list(cells.values())))
    for a, b in itertools.product(range(4), repeat=2):
        pairs = itertools.product(zip(cells, units, strict=True), repeat=2)
        cosines = [u @ v for ((c, s), u), ((d, t), v) in pairs if (c, d) == (a, b) and s != t]
        assert probe.class_pairs[a][b] == pytest.approx(statistics.fmean(cosines), abs=1e-6)

    pytest.importorskip("matplotlib")
    names = ["a", "$\\bad{$", "c", "d"]
    matrix, bars = probe.plot(tmp_path / "probe.png", class_names=names).axes[:2]
    assert [label.get_text() for label in matrix.get_yticklabels()] == names
    assert matrix.images[0].get_array()[0, 1] == probe.class_pairs[0][1]
    assert [bar.get_width() for bar in bars.patches] == list(probe.groups.values())
    with pytest.raises(ValueError, match="nothing to draw"):
        probe_accordance(model, loss_of(model), batches).plot()


def test_any_search_can_be_drawn_and_prints_significant_digits():
    pytest.importorskip("matplotlib")
    search = LevelSearch(threshold=-0.003)
    search.update(1, 0.5, -0.01317)
    assert "-0.0132" in str(search.result())
    assert [line.get_ydata()[0] for line in search.result().plot().axes[1].lines] == [
        -0.01317,
        0,
        -0.003,
    ]


@pytest.mark.parametrize(
    ("patterns", "modules"),
    [("layers.1", ["layers.1"]), (["layers.1*", "head."], ["layers.1", "layers.10", "head"])],
)
def test_prefixes_and_patterns_choose_parameters_everywhere(patterns, modules):
    model = Words(12)
    batches, tracker = word_batches(12, 4), AccordanceTracker(patterns)
    chosen = [p for name in modules for p in model.get_submodule(name).parameters()]
    flooding = Flooding(
        model, "auto", loss_fn=loss_of(model), batches=batches, parameters=patterns, probe_every=1
    )
    flooding(torch.tensor(1.0))
    for x, y in batches:
        split = class_gradients(rows_loss(model, (x, y)), model, y)
        tracker.update(split.grads, split.labels)
    found = [
        probe_accordance(model, loss_of(model), batches, parameters=patterns).accordance,
        probe_accordance(model, loss_of(model), batches, groups={"own": patterns}).groups["own"],
        flooding.metrics()["accordance"],
        tracker.compute().item(),
    ]
    assert found == pytest.approx([stored_accordance(model, batches, chosen)] * 4, abs=1e-6)
