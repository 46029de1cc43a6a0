"""Every way to use a parameter or to mix rows, against separate masked passes in float64."""

import collections
import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from floodingx_ext import AccordanceMonitor
from floodingx_ext._monitor import collector, outer_products, rows
from tests.monitor.generated import try_seed
from tests.monitor.helpers import Net, check, classify

N = 6  # rows, tokens and features alike, so that no shape gives an axis away
LABELS = torch.tensor([2, 0, 1, 0, 2, 2])
TOKENS = torch.arange(N * N)
SHUFFLED = TOKENS * 7 % (N * N)


def reordered(x, keep_range):
    index = torch.arange(N)
    if not keep_range:
        index.copy_(index.flip(0))
    return x + x[index, torch.tensor([1, 2, 0, 5, 5, 3])][:, None]


def sorted_by(x, taken, put, between=torch.sin):
    lines = x.flatten(0, 1)
    return torch.zeros_like(lines).index_copy_(0, put, between(lines[taken])).view_as(x)


def through_columns(lines):
    index = SHUFFLED[:9, None].expand(-1, N)
    return torch.zeros_like(lines).scatter_add(0, index, lines.gather(0, index).sin())


def in_chunks(lines):
    return torch.cat([chunk.sin() for chunk in lines.split(7)])


def written(x, index, values):
    result = x * 1
    result[index] = values
    return result


def assigned(x, mask):
    result = torch.zeros_like(x)
    result[mask] = x[mask].softmax(-1)
    return result


def pooled(images):
    return F.adaptive_avg_pool2d(images.contiguous(memory_format=torch.channels_last), 1)


APART = {
    "activations": lambda x: F.gelu(x).tanh() + F.silu(x).sigmoid() * F.softplus(x).sqrt(),
    "in place": lambda x: x.relu_().clone().mul_(2).add_(1),
    "dropout": lambda x: F.dropout(x, 0.3),
    "softmax": lambda x: x.softmax(1) + x.log_softmax(-1) + x.cumsum(-2),
    "means": lambda x: x - x.mean(1, keepdim=True) + x.sum(-1)[:, None] * x.amax((1, 2), True),
    "variance": lambda x: (
        x / x.std(-1, keepdim=True) + F.normalize(x, dim=1) + x.max(2)[0][:, None]
    ),
    "attention": lambda x: (x @ x.mT).softmax(-1) @ x,
    "fused attention": lambda x: F.scaled_dot_product_attention(*[x[:, None]] * 3)[:, 0],
    "einsum": lambda x: torch.einsum("btd,bsd->bst", x, x),
    "there and back": lambda x: (
        x.permute(2, 0, 1).cumsum(0).reshape(N * N, N).T.reshape(N, N, N).movedim(2, 0)
    ),
    "pieces": lambda x: torch.cat(x.chunk(2, 1)[::-1], 1) + torch.stack(x.unbind(2), 1),
    "stacked first": lambda x: torch.stack([x, x.sin()]).sum(0),
    "rolled": lambda x: x.roll(1, 1).flip(2) + F.pad(x, (1, -1)),
    "gathered": lambda x: x.gather(1, x.argsort(1)) + x.sort(2).values,
    "where": lambda x: torch.where(x > 0, x, x.square()).masked_fill(x > 1, 0).clamp(-1, 1),
    "pooled": lambda x: F.interpolate(F.max_pool1d(x, 2) + F.avg_pool1d(x, 2), scale_factor=2),
    "bare norms": lambda x: F.layer_norm(x, [N]) + F.instance_norm(x) + F.group_norm(x, 2),
    "last token": lambda x: reordered(x, keep_range=True),
    "checkpoint": lambda x: checkpoint(torch.sin, x, use_reentrant=False),
    "an empty slice": lambda x: torch.cat([x[..., :N].sin(), x[..., N:]], -1),
    "some features": lambda x: x[..., [1, 1, 0, 5, 4, 2]] + x[..., [2], :],
    "scattered within a token": lambda x: torch.zeros_like(x).scatter(2, x.argsort(2), x),
    "written in part": lambda x: written(x, (..., slice(2)), x[..., 3:5].sin()),
    "copied in part": lambda x: (y := x * 1, y[:, 0].copy_(x[:, 1].sin()))[0],
    "in chunks of tokens": lambda x: x + in_chunks(x.flatten(0, 1)).view_as(x),
    "a number in the index": lambda x: x * x[TOKENS[:N], 2, 1:3, None].sum(1)[:, None],
    "after a new dimension": lambda x: x + x[None, TOKENS[:N]][0].sin(),
    "some tokens": lambda x: x[:, torch.tensor([1, 1, 0, 5, 4, 2])],
    "rows in another order": lambda x: x.index_select(0, torch.tensor([1, 0, 2, 3, 4, 5])),
    "sorted and put back": lambda x: x + sorted_by(x, SHUFFLED, SHUFFLED),
    "gathered and scattered": lambda x: x + through_columns(x.flatten(0, 1)).view_as(x),
    "masked and assigned": lambda x: x + assigned(x, x[..., 0] > 0),
    "nothing masked": lambda x: x + assigned(x, x[..., 0] > 100),
    "one token masked": lambda x: x + assigned(x, x[..., 0] == x[..., 0].max()),
    "pooled in channels_last": lambda x: x * pooled(x.unflatten(2, (2, 3))).flatten(2),
}
MIXED = {
    "mean of the batch": lambda x: x - x.mean(0),
    "kept mean": lambda x: x - x.mean(0, keepdim=True),
    "mean of all": lambda x: x * x.mean(),
    "mixup": lambda x: 0.7 * x + 0.3 * x[torch.randperm(N)],
    "mixup at weight 0": lambda x: x + 0 * x.flip(0),
    "a token taken by two rows": lambda x: x.flatten(0, 1)[TOKENS.clamp(max=N * N - 8)].view_as(x),
    "tokens put into other rows": lambda x: x + sorted_by(x, TOKENS.roll(1), TOKENS),
    "mixed while gathered": lambda x: sorted_by(x, TOKENS, TOKENS, lambda lines: lines.cumsum(0)),
    "scattered by value": lambda x: x + torch.zeros_like(x).scatter_add(0, x.argsort(0), x),
    "strided": lambda x: x + x.as_strided(x.shape, (1, N, N * N)),
    "behind a dead ReLU": lambda x: x + (x.roll(1, 0) - 100).relu(),
    "rolled flat": lambda x: x.roll(1),
    "softmax": lambda x: x.softmax(0),
    "cumsum": lambda x: x.cumsum(-3),
    "two orders": lambda x: x + x.transpose(0, 1),
    "attention": lambda x: F.scaled_dot_product_attention(*[x.transpose(0, 1)[None]] * 3)[
        0
    ].transpose(0, 1),
    "similarity": lambda x: (x.flatten(1) @ x.flatten(1).T @ x.flatten(1)).view_as(x) / 30,
    "one value a row": lambda x: x * (x.mean() - x.mean((1, 2)))[:, None, None],
    "less one value a row": lambda x: x * ((s := x.mean((1, 2))).mean() - s)[:, None, None],
    "first row": lambda x: x * x[0],
    "shifted": lambda x: F.pad(x, (0, 0, 0, 0, 1, -1)),
    "halves swapped": lambda x: x + torch.cat(x.chunk(2)[::-1]),
    "written from one row": lambda x: written(x, (slice(None), 0), x[:, 0, 0]),
    "written to other rows": lambda x: written(x, slice(1, None), x[:-1]),
    "copied across": lambda x: (y := x * 1, y.transpose(0, 1).copy_(x))[0] + x,
    "indices apart": lambda x: x + x[..., None][:, TOKENS[:N], :, TOKENS[:N] * 0],
    "stacked back": lambda x: torch.stack(x.unbind(0)[::-1]),
    "sorted": lambda x: x.sort(0).values,
    "selected": lambda x: x + x.index_select(0, torch.tensor([1, 0, 2, 3, 4, 5])),
    "batch statistics": lambda x: F.batch_norm(x, None, None, training=True),
    "norm of all": lambda x: F.layer_norm(x, x.shape),
    "rows as channels": lambda x: F.conv1d(x.transpose(0, 1), x.new_ones(N, N, 1)).transpose(0, 1),
    "changed range": lambda x: reordered(x, keep_range=False),
}


def around(*operations):
    def forward(self, x):
        x = self.first(x)
        for operation in operations:
            x = operation(x)
        return self.last(x.flatten(1))

    return Net(forward, first=nn.Linear(N, N), last=nn.Linear(N * N, 3))


def check_on_tokens(model, **options):
    return check(model, classify(torch.randn(N, N, N).double(), labels=LABELS), LABELS, **options)


@pytest.mark.parametrize("name", APART)
def test_operations_that_keep_rows_apart_take_the_fast_way(name):
    check_on_tokens(around(APART[name]))


@pytest.mark.parametrize("name", MIXED)
def test_layers_before_a_mix_of_rows_take_masked_passes(name):
    assert "masked pass" in check_on_tokens(around(MIXED[name]), slow=["first"]).explain()


@pytest.fixture(params=["parts", "small blocks", "items"])
def method(request, monkeypatch):
    monkeypatch.setattr(
        outer_products, "_COST_OF_A_PART", 1e9 if request.param == "items" else -1e9
    )
    monkeypatch.setattr(outer_products, "_ITEMS_PER_BAND_ON_CPU", 10)
    if request.param == "small blocks":
        monkeypatch.setattr(collector, "_BLOCK_BYTES_ON_CPU", 1)
        monkeypatch.setattr(collector, "_MOST_BYTES", 600)
        monkeypatch.setattr(rows, "_MOST_CLASSES_BY_PRODUCT", 1)


def frozen(module, *names):
    for name in names:
        getattr(module, name).requires_grad_(False)
    return module


def with_statistics(norm):
    norm.running_mean.normal_()
    norm.running_var.uniform_(0.5, 2)
    return norm.eval()


def images(layer):
    return nn.Sequential(nn.Unflatten(2, (2, 3)), layer)


LAYERS = {
    "wide linear": lambda: nn.Linear(N, 37),
    "no bias": lambda: nn.Linear(N, 4, bias=False),
    "bias alone": lambda: frozen(nn.Linear(N, 4), "weight"),
    "weight alone": lambda: frozen(nn.Linear(N, 4), "bias"),
    "transposed": lambda: Net(
        lambda m, x: torch.addmm(m.b, x.flatten(0, 1), m.w), w=torch.randn(N, 20), b=torch.randn(20)
    ),
    "time first": lambda: Net(
        lambda m, x: m.f(x.transpose(0, 1)).transpose(0, 1), f=nn.Linear(N, 5)
    ),
    "twice": lambda: Net(lambda m, x: m.f(m.f(x).tanh()), f=nn.Linear(N, N)),
    "without its module": lambda: Net(lambda m, x: F.linear(x, weight=m.w), w=torch.randn(4, N)),
    "conv1d": lambda: nn.Conv1d(N, 4, 3, padding="same", padding_mode="reflect"),
    "conv2d": lambda: images(nn.Conv2d(N, 4, 2, stride=(1, 2), padding=1, dilation=(2, 1))),
    "grouped": lambda: images(nn.Conv2d(N, 4, 2, groups=2, bias=False)),
    "grouped deconvolution": lambda: images(nn.ConvTranspose2d(N, 4 * N, 2, groups=3)),
    "channels last": lambda: images(nn.Conv2d(N, 4, 2)).to(memory_format=torch.channels_last),
    "conv3d": lambda: nn.Sequential(nn.Unflatten(2, (1, 2, 3)), nn.Conv3d(N, 2, (1, 2, 2))),
    "deconvolution": lambda: images(nn.ConvTranspose2d(N, 3, 2, stride=2, output_padding=1)),
    "windows": lambda: Net(
        lambda m, x: m.f(x.reshape(N * 2, 3, 2, 3)).reshape(N, -1), f=nn.Conv2d(3, 4, 2)
    ),
    "layer norm": lambda: nn.LayerNorm([N, N]),
    "rms norm": lambda: nn.RMSNorm(N),
    "group norm": lambda: images(nn.GroupNorm(2, N)),
    "instance norm": lambda: nn.InstanceNorm1d(N, affine=True, track_running_stats=True),
    "frozen batch norm": lambda: images(with_statistics(nn.BatchNorm2d(N))),
    "scale and shift": lambda: Net(
        lambda m, x: m.a * x + m.b + x * m.c,
        a=torch.randn(N),
        b=torch.randn(1, N, 1),
        c=torch.ones(1),
    ),
    "class token": lambda: Net(
        lambda m, x: torch.cat([m.token.expand(len(x), -1, -1), x], 1), token=torch.randn(1, 1, N)
    ),
    "attention": lambda: Net(
        lambda m, x: m.f(x, x, x)[0], f=nn.MultiheadAttention(N, 2, batch_first=True)
    ),
}


def with_head(layer):
    def forward(self, x):
        return self.last(self.layer(self.first(x)).reshape(N, -1).tanh())

    width = layer.double()(torch.randn(N, N, N).double()).numel() // N
    return Net(forward, first=nn.Linear(N, N), layer=layer, last=nn.Linear(width, 3))


@pytest.mark.parametrize("name", LAYERS)
def test_known_layers_take_the_fast_way(name, method):
    check_on_tokens(with_head(LAYERS[name]()))


def tied_to_a_product():
    return Net(lambda m, x: m.f(x) @ m.f.weight, f=nn.Linear(N, N, bias=False))


def on_some_images(m, x):
    images, is_taken = x.reshape(N * 2, 3, 2, 3), torch.arange(N * 2) % 5 < 2
    return images.index_add(0, is_taken.nonzero()[:, 0], m.f(images[is_taken]))


def scaled_in_a_checkpoint(scale):
    def forward(m, x):
        return checkpoint(lambda x: x * scale(m.w), x, use_reentrant=False)

    return Net(forward, w=torch.randn(N))


OTHER_USES = {
    "product": lambda: Net(lambda m, x: x @ m.w, w=torch.randn(N, 2)),
    "scalar": lambda: Net(lambda m, x: x * m.w, w=torch.tensor(2.0)),
    "one for each row": lambda: Net(lambda m, x: x + m.w, w=torch.randn(N, 1, 1)),
    "one more": lambda: Net(lambda m, x: x * (1 + m.w) - x / m.w.exp(), w=torch.randn(N)),
    "one more in a checkpoint": lambda: scaled_in_a_checkpoint(lambda w: 1 + w),
    "tied to a product": tied_to_a_product,
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(N, 3)),
    "normed convolution": lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(N, 3, 2)),
    "pieces of a weight": lambda: Net(
        lambda m, x: F.linear(x, m.w[:2], m.w[2:, 0]), w=torch.randn(4, N)
    ),
    "learned query": lambda: Net(
        lambda m, x: x * m.f(m.query), f=nn.Linear(2, N), query=torch.randn(N, 2)
    ),
    "bias of attention": lambda: Net(
        lambda m, x: F.scaled_dot_product_attention(x, x, x, m.w[SHUFFLED % 4].view(N, N)),
        w=torch.randn(4),
    ),
    "uneven padding": lambda: nn.Conv1d(N, 2, 2, padding="same"),
    "prelu": nn.PReLU,
    "a class without an image": lambda: Net(on_some_images, f=nn.Conv2d(3, 3, 1)),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", OTHER_USES)
def test_any_other_use_repeats_only_its_own_nodes(name):
    check_on_tokens(with_head(OTHER_USES[name]()))


NEED_MASKED_PASSES = {
    "saved by a checkpoint": (lambda: scaled_in_a_checkpoint(torch.exp), ["layer"]),
    "a weight from the batch": (
        lambda: Net(lambda m, x: F.linear(x, m.f(x[:, 0])), f=nn.Linear(N, N)),
        ["first", "layer"],
    ),
    "batch norm": (lambda: nn.BatchNorm1d(N), ["first"]),
    "batch norm in a checkpoint": (
        lambda: Net(lambda m, x: checkpoint(m.f, x, use_reentrant=False), f=nn.BatchNorm1d(N)),
        ["first", "layer"],
    ),
    "attention over the rows": (
        lambda: Net(lambda m, x: m.f(x, x, x)[0], f=nn.MultiheadAttention(N, 2)),
        ["first", "layer.f.in_proj"],
    ),
    "layer over the rows": (
        lambda: Net(lambda m, x: m.f(x.movedim(0, 2)).movedim(2, 0), f=nn.Linear(N, N)),
        ["first", "layer"],
    ),
}


@pytest.mark.parametrize("name", NEED_MASKED_PASSES)
def test_coupled_rows_and_held_tensors_take_masked_passes(name):
    make, slow = NEED_MASKED_PASSES[name]
    check_on_tokens(with_head(make()), slow=slow)


def test_the_cost_of_masked_passes_is_told_once(recwarn):
    warnings.simplefilter("always")
    model = with_head(nn.BatchNorm1d(N))
    monitor = AccordanceMonitor(model)
    for labels in [0] * N, LABELS, LABELS:
        model.zero_grad()
        with monitor(labels):
            model(torch.randn(N, N, N).double()).square().sum().backward()
    (warning,) = recwarn
    assert re.search("3 more backward passes.* 2 of 6 .*BatchNorm.*every=10", str(warning.message))


def positions(m, ids):
    x = m.words(ids)
    x += m.places(torch.arange(N)[None])
    return m.places(torch.arange(N)) * x


def table(rows=50, **options):
    return nn.Embedding(rows, 20, **options)


EMBEDDINGS = {
    "large": (lambda m, ids: m.words(ids), lambda: {"words": table()}, []),
    "small": (lambda m, ids: m.words(ids), lambda: {"words": table(9)}, []),
    "padding": (lambda m, ids: m.words(ids), lambda: {"words": table(9, padding_idx=-2)}, []),
    "sparse": (lambda m, ids: m.words(ids), lambda: {"words": table(sparse=True)}, []),
    "max norm": (lambda m, ids: m.words(ids), lambda: {"words": table(max_norm=1.0)}, []),
    "time first": (lambda m, ids: m.words(ids.T).transpose(0, 1), lambda: {"words": table()}, []),
    "positions": (positions, lambda: {"words": table(), "places": table(N)}, []),
    "positions with padding, in a checkpoint": (
        lambda m, ids: checkpoint(positions, m, ids, use_reentrant=False),
        lambda: {"words": table(), "places": table(N, padding_idx=1)},
        [],
    ),
    "broadcast over its row's tokens, and used as it is": (
        lambda m, ids: (own := m.users(ids[:, :1])) * m.words(ids) + own.sin(),
        lambda: {"words": table(), "users": table()},
        [],
    ),
    "broadcast over the rows, and used as it is": (
        lambda m, ids: m.words(ids) + (own := m.places(torch.arange(N))) + own.sin(),
        lambda: {"words": table(), "places": table(N)},
        [],
    ),
    "tied head": (
        lambda m, ids: F.linear(m.words(ids), m.words.weight)[..., :20],
        lambda: {"words": table()},
        [],
    ),
    "changed positions": (
        lambda m, ids: m.words(ids) + m.places(torch.arange(N)).sin(),
        lambda: {"words": table(), "places": table(N)},
        [],
    ),
    "by frequency": (
        lambda m, ids: m.words(ids),
        lambda: {"words": table(scale_grad_by_freq=True)},
        [],
    ),
    "sparse bags": (
        lambda m, ids: m.bags(ids.flatten(), torch.arange(N) * N)[:, None].expand(N, N, 20),
        lambda: {"bags": nn.EmbeddingBag(50, 20, sparse=True)},
        ["bags"],
    ),
}


@pytest.mark.parametrize("name", EMBEDDINGS)
def test_embeddings(name, method):
    look_up, parts, slow = EMBEDDINGS[name]
    model = Net(
        lambda m, ids: m.last(look_up(m, ids).flatten(1).tanh()), **parts(), last=nn.Linear(120, 3)
    )
    check(model, classify(torch.randint(9, (N, N)), labels=LABELS), LABELS, slow=slow)


@pytest.mark.parametrize("first", range(0, 600, 100))
def test_generated_models(first):
    outcomes = collections.Counter(map(try_seed, range(first, first + 100)))
    assert outcomes["measured the fast way"] > 5
    assert outcomes["measured by masked passes"] > 30
