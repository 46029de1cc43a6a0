"""What reaches the weights past the outputs: a penalty is left out, and data is refused."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize

from floodingx_ext import AccordanceMonitor
from tests.models import make_batch
from tests.monitor.helpers import Net, advised, check, refusal

N = 6  # rows and features alike
torch.manual_seed(0)
X, Y = make_batch([2, 0, 1, 0, 2, 2])
X, ANCHOR, OTHER_BATCH = X.double(), *torch.randn(2, N, N).double()


def stack(first=None):
    def forward(self, x):
        self.hidden = self.first(x).tanh()
        return self.last(self.hidden)

    model = Net(forward, first=first or nn.Linear(N, N), last=nn.Linear(N, 3), scale=torch.ones(()))
    model.register_buffer("smoother", torch.randn(N, N).double())
    return model


def with_term(term):
    def run(model):
        logits = model(X)
        loss = F.cross_entropy(logits, Y) + term(model, logits)
        del model.hidden
        return [logits], loss

    return run


PENALTIES = {
    "squares": lambda m, _: sum(p.square().sum() for p in m.parameters()) / len(X),
    "a plain sum": lambda m, _: m.first.weight.sum(),
    "norm of all": lambda m, _: nn.utils.parameters_to_vector(m.parameters()).norm(1),
    "orthogonal": lambda m, _: (m.first.weight @ m.first.weight.T - torch.eye(N)).norm(),
    "anchor": lambda m, _: (ANCHOR.abs() * (m.first.weight - ANCHOR) ** 2).sum(),
    "product with a buffer": lambda m, _: (m.smoother @ m.first.weight).square().sum(),
    "added to each row": lambda m, logits: (logits.square().sum(1) + m.first.bias.norm()).mean(),
    "far larger than the data": lambda m, _: 1e4 * m.first.weight.square().sum(),
}


@pytest.mark.parametrize("name", PENALTIES)
def test_a_penalty_on_the_weights_belongs_to_no_class(name):
    check(stack(), with_term(PENALTIES[name]), Y)


@pytest.mark.parametrize("units", [N, 2 * N])
@pytest.mark.parametrize("is_cached", [False, True])
def test_a_penalty_on_a_parametrized_weight(units, is_cached):
    first = nn.Sequential(parametrizations.weight_norm(nn.Linear(N, units)), nn.Linear(units, N))
    run = with_term(lambda model, _: model.first[0].weight.sin().sum())
    check(stack(first), parametrize.cached()(run) if is_cached else run, Y, slow=["first.0.param"])


DATA = {
    "a hidden layer": lambda m, _: m.hidden.square().mean(),
    "a tied head outside": lambda m, logits: (logits @ m.last.weight).square().mean(),
    "a temperature": lambda m, logits: F.cross_entropy(logits / m.scale, Y),
    "a learned weight of the loss": lambda m, logits: m.scale.exp() * logits.square().mean(),
    "the inputs, of the weight's shape": lambda m, _: (m.first.weight - X).square().sum(),
    "the inputs' mean": lambda m, _: (m.first.bias - X.mean(0)).square().sum(),
    "other inputs": lambda m, _: F.linear(OTHER_BATCH, m.first.weight).square().sum(),
    "the labels": lambda m, _: m.last.weight[Y].square().sum(),
    "detached features": lambda m, _: (m.first.bias - m.hidden.detach().mean(0)).norm(),
}


@pytest.mark.parametrize("name", DATA)
def test_data_that_passes_the_outputs_by_is_refused(name):
    model, run = stack(), with_term(DATA[name])
    error = refusal(model, run, Y, "The batch reaches .* passes no output of the model with 6 rows")
    check(model, run, Y, slow=None, **advised(error, "parameters"))


def test_a_loss_beside_a_cache_is_refused():
    def forward(self, x):
        cache = self.first(x)
        return {"loss": F.cross_entropy(self.last(cache.tanh()), Y), "logits": None, "cache": cache}

    model = Net(forward, first=nn.Linear(N, N), last=nn.Linear(N, 3))
    refusal(model, lambda m: ([], m(X)["loss"]), Y, "reaches 'last.weight'.*such as its logits")


def test_an_output_that_the_model_is_given_again():
    def run(model, is_reference=False):
        first = model(X)
        passed_on, for_loss = first.tanh(), first.clone() if is_reference else first
        second = model(passed_on)
        term = for_loss.tanh() if is_reference else passed_on
        return [for_loss, second], F.cross_entropy(second, Y) + term.square().mean()

    model = nn.Sequential(nn.Linear(N, N), nn.BatchNorm1d(N)).double()
    check(model, run, Y, slow=[""], reference_run=lambda model: run(model, True))


PICKS = {
    "mask": lambda x, mask: x[mask],
    "flat mask": lambda x, mask: x.flatten(0, 1)[mask.flatten()],
    "indices": lambda x, mask: x[mask.nonzero(as_tuple=True)],
    "lists": lambda x, mask: x[tuple(mask.nonzero().T.tolist())],
    "index_select": lambda x, mask: x.flatten(0, 1).index_select(0, mask.flatten().nonzero()[:, 0]),
    "gather": lambda x, mask: x.flatten(0, 1).gather(0, mask.flatten().nonzero().expand(-1, N)),
    "pieces": lambda x, mask: torch.cat([a[b] for a, b in zip(x, mask, strict=True)]),
}


def picking(name, mask, is_frozen):
    def forward(self, x):
        hidden = self.first(x)
        return self.last(hidden.mean(1)), self.words(PICKS[name](hidden, mask).tanh())

    def run(model):
        outputs = model(tokens)
        return outputs, F.cross_entropy(outputs[0], Y) + outputs[1].square().mean()

    tokens, first = torch.randn(N, 4, N).double(), nn.Linear(N, N).requires_grad_(not is_frozen)
    return Net(forward, first=first, last=nn.Linear(N, 3), words=nn.Linear(N, 2)), run


@pytest.mark.parametrize("name", PICKS)
@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_line_for_each_masked_token_gets_the_same_answer_for_any_count(name, is_frozen):
    for count in (1, N - 1, N, N + 1, 2 * N):
        mask = (torch.arange(N * 4) < count).view(N, 4)
        refusal(*picking(name, mask, is_frozen), Y, "with all tokens of each row")


@pytest.mark.parametrize("name", PICKS)
def test_one_masked_token_in_each_row_is_that_rows_line(name):
    check(*picking(name, F.one_hot(Y, 4).bool(), is_frozen=False), Y, slow=None)


@pytest.mark.parametrize("length", [N, N + 1])
@pytest.mark.parametrize(
    "second",
    [
        lambda m, hidden: m.router(hidden).softmax(-1).mean((0, 1)),
        lambda m, hidden: hidden.transpose(0, 1),
        lambda m, hidden: hidden.mean((0, 2)),
    ],
)
def test_a_first_dimension_that_only_happens_to_fit_is_refused(second, length):
    def forward(self, x):
        hidden = self.first(x)
        return self.last(hidden.mean(1)), second(self, hidden)

    def run(model):
        logits, other = model(torch.randn(N, length, N).double())
        return [], F.cross_entropy(logits, Y) + other.square().mean()

    model = Net(forward, first=nn.Linear(N, N), last=nn.Linear(N, 3), router=nn.Linear(N, length))
    refusal(model, run, Y, "rows first")


@pytest.mark.parametrize(
    "inputs",
    [
        lambda _: torch.eye(N, dtype=torch.float64),
        lambda model: model.smoother,
        lambda model: model.first.weight,
        lambda _: nn.Parameter(X.clone()),
    ],
)
def test_whatever_the_model_is_given_is_the_batch(inputs):
    def run(model):
        logits = model(inputs(model))
        return [logits], F.cross_entropy(logits, Y)

    check(stack(), run, Y, slow=None)


def test_a_penalty_alone_is_no_step():
    model = stack()
    monitor = AccordanceMonitor(model)
    with monitor(Y):
        model.first.weight.square().sum().backward()
    assert monitor.metrics() == {"measured_steps": 0, "skipped_steps": 1}
