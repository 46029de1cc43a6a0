"""What reaches the weights past the outputs: a penalty is left out, and data is refused."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize

from floodingx_ext import AccordanceMonitor
from tests.models import make_batch
from tests.monitor.helpers import Net, advised, check, classify, mean_cosine, refusal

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
    slow = ["first.0.param"] if is_cached else []
    check(stack(first), parametrize.cached()(run) if is_cached else run, Y, slow=slow)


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
        model, run = picking(name, mask, is_frozen)
        if is_frozen or name == "pieces":  # the graph then shows no index
            refusal(model, run, Y, "with all tokens of each row")
        else:
            check(model, run, Y, labels_of_lines=[Y, Y[mask.nonzero()[:, 0]]])


def test_rows_that_were_sorted_count_only_once_they_are_put_back():
    order, run = torch.tensor([3, 1, 0, 2, 5, 4]), classify(torch.randn(N, 4, N).double(), labels=Y)

    def picking(*index):
        return Net(lambda m, x: m.first(x[order])[index], first=nn.Linear(N, N))

    check(picking(order.argsort(), Y), run, Y)
    mask = torch.arange(N * 4).view(N, 4) < N
    refusal(picking(mask), run, Y, "rows first")


def test_packed_tokens_that_happen_to_fill_equal_blocks_are_refused():
    def forward(self, tokens):
        hidden = self.first(tokens)
        return self.last(hidden[torch.tensor([0, 3, 4, 7, 8, 11])]), hidden

    def run(model):
        logits, hidden = model(torch.randn(2 * N, N).double())
        return [], F.cross_entropy(logits, Y) + hidden.square().mean()

    refusal(Net(forward, first=nn.Linear(N, N), last=nn.Linear(N, 3)), run, Y, "rows first")


def test_chosen_and_rejected_texts_in_one_batch():
    def run(model):
        scores = model(torch.cat([X, OTHER_BATCH]))
        return [scores], -F.logsigmoid(scores[:N] - scores[N:]).mean()

    model = nn.Linear(N, 1).double()
    refusal(model, run, Y, r"torch\.cat\(\[labels, labels\]\)")
    check(model, run, torch.cat([Y, Y]))


def test_one_loader_for_each_task():
    model, batches = nn.Linear(N, 1).double(), {"a": X[:2], "b": X[2:]}
    labels = [0, 0, 1, 1, 1, 1]

    def run(model):
        return [], sum(model(x).sin().mean() for x in batches.values())

    refusal(model, run, labels, "give each call and its backward a block")
    monitor = AccordanceMonitor(model)
    for task, x in batches.items():
        with monitor([task] * len(x), ends_step=task == "b"):
            model(x).sin().mean().backward()
    losses = (model(x).sin().mean() for x in batches.values())
    wanted = mean_cosine([torch.autograd.grad(loss, [*model.parameters()]) for loss in losses])
    assert monitor.metrics()["accordance"] == pytest.approx(wanted)


@pytest.mark.parametrize("mixes_tokens", [False, True])
def test_a_label_for_each_token(mixes_tokens):
    def forward(self, x):
        hidden = self.first(x)
        return self.last(hidden.cumsum(1) if mixes_tokens else hidden.tanh())

    def run(model):
        logits = model(tokens)
        return [logits], F.cross_entropy(logits.flatten(0, 1), tags.flatten())

    tokens, tags = torch.randn(N, 4, N).double(), torch.randint(3, (N, 4))
    tags[1, 2:] = -100
    model = Net(forward, first=nn.Linear(N, N), last=nn.Linear(N, 3))
    check(model, run, tags, slow=["first"] if mixes_tokens else [])
    refusal(model, run, tags, "denoise needs a label for each row", denoise=True)
    refusal(model, run, tags[:, 1:], r"labels has the shape \(6, 3\)")
    refusal(model, run, [[0, 1], [1]], r"labels\[1\] has 1 values")


def test_one_hot_labels_are_not_taken_for_those_of_tokens():
    refusal(stack(), with_term(lambda *_: 0), F.one_hot(Y), "argmax")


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
