"""Makes a model and a loss from a seed, with everything that has ever misled the monitor.

``python -m tests.monitor.generated 0 20000`` tries that range of seeds, and counts the outcomes.
"""

import collections
import random
import sys
import warnings

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

from floodingx_ext import AccordanceMonitor
from tests import reference
from tests.monitor.foreign import Counting, Flipping, Overwriting, Reversal

STAGES, OUTPUTS = [], []


def stage(*makers):
    STAGES.extend(makers)
    return makers[0]


def output(make):
    OUTPUTS.append(make)
    return make


def plainly(*operations):
    """Each maps [rows, tokens, features] to that shape."""
    stage(*[lambda _, operation=operation: operation for operation in operations])


def of_one_value_a_row(operation):
    return lambda x: x * operation(x.mean((1, 2)))[:, None, None]


plainly(
    lambda x: F.gelu(x) + x.softmax(1) * x.cumsum(-1),
    lambda x: F.dropout(x, 0.3),
    lambda x: (x @ x.mT).softmax(-1) @ x,
    lambda x: F.scaled_dot_product_attention(*[x[:, None]] * 3)[:, 0],
    lambda x: torch.cat(x.chunk(2, -1)[::-1], -1),
    lambda x: torch.stack(x.unbind(1)[::-1], 1),
    lambda x: x.transpose(0, 1).cumsum(0).transpose(0, 1),
    lambda x: x.clone().index_fill_(1, torch.tensor([0]), 0.5),
    lambda x: (y := x * 1, y[:, 0].mul_(2))[0],
    lambda x: x + x[torch.arange(len(x)), x[..., 0].argmax(1)][:, None],
    lambda x: torch.cat([x.sin(), x[..., :0]], -1),
    lambda x: x - x.mean(0),
    lambda x: x.softmax(0),
    lambda x: 0.7 * x + 0.3 * x[torch.randperm(len(x))],
    lambda x: x + x[torch.randint(len(x), (len(x),))],
    lambda x: x.flatten().roll(1).view_as(x),
    lambda x: x + x.transpose(0, 1).reshape(x.shape),
    lambda x: x + x.transpose(0, 2).reshape(x.shape),
    lambda x: F.batch_norm(x, None, None, training=True),
    of_one_value_a_row(torch.sin),
    of_one_value_a_row(lambda s: s.mean() - s),
    of_one_value_a_row(lambda s: s - s.mean()),
    of_one_value_a_row(lambda s: s * s.flip(0)),
    of_one_value_a_row(lambda s: (s[:, None] * s).sum(1)),
)


@stage
def layer(case):
    tokens, width = case.tokens, case.width
    makers = [
        lambda: nn.Linear(width, width),
        lambda: nn.Linear(width, width, bias=False),
        lambda: nn.LayerNorm(width),
        lambda: nn.RMSNorm(width, eps=0.1),
        lambda: nn.Conv1d(tokens, tokens, 3, padding=1),
        lambda: nn.GroupNorm(1, tokens),
        lambda: nn.BatchNorm1d(tokens),
        lambda: nn.BatchNorm1d(tokens).eval(),
        lambda: parametrizations.weight_norm(nn.Linear(width, width)),
        lambda: parametrizations.spectral_norm(nn.Linear(width, width)).eval(),
    ]
    module = case.add(case.random.choice(makers)())
    if case.random.random() < 0.1:
        module.requires_grad_(False)
    return module


stage(*[layer] * 7)


@stage
def used_twice(case):
    module = layer(case)
    return lambda x: module(module(x).tanh())


@stage
def time_first(case):
    module = case.add(nn.Linear(case.width, case.width))
    return lambda x: module(x.transpose(0, 1)).transpose(0, 1)


@stage
def recurrent(case):
    module = case.add(case.random.choice([nn.LSTM, nn.GRU])(case.width, case.width))
    return lambda x: module(x.transpose(0, 1))[0].transpose(0, 1)


@stage
def attention(case):
    module = case.add(nn.MultiheadAttention(case.width, 1, batch_first=case.random.random() < 0.7))
    return lambda x: module(x, x, x)[0]


@stage
def bare_parameter(case):
    shapes = [(), (case.width,), (case.tokens, 1), (1, 1, case.width), (case.rows, 1, 1)]
    own = case.add(nn.ParameterList([torch.randn(case.random.choice(shapes))]))
    uses = [lambda x: x * own[0], lambda x: own[0] + x, lambda x: x * (1 + own[0])]
    return case.random.choice(uses)


@stage
def derived_weight(case):
    own = case.add(nn.ParameterList([torch.randn(case.width, case.width), torch.randn(case.width)]))
    uses = [
        lambda x: x @ own[0].sin(),
        lambda x: F.linear(x, own[0] * own[1], own[0][0]),
        lambda x: F.layer_norm(x, [case.width], 1 + own[1]) / own[0].exp().sum(0),
        lambda x: x * (w := own[1].tanh()) + F.linear(x, own[0], w),
        lambda x: x + own[0][case.ids % case.width],
        lambda x: x + own[0].sin()[case.ids % case.width],
    ]
    return case.random.choice(uses)


@stage
def experts(case):
    router, count = case.add(nn.Linear(case.width, 3)), case.random.randint(1, 2)
    modules = [case.add(nn.Linear(case.width, case.width)) for _ in range(3)]
    is_time_first, way = case.random.random() < 0.3, case.random.randrange(4)

    def forward(x):
        x = x.transpose(0, 1) if is_time_first else x
        lines = x.flatten(0, 1)
        weights, chosen = router(lines).softmax(-1).topk(count)
        total = torch.zeros_like(lines)
        for number, module in enumerate(modules):
            tokens, ranks = (chosen == number).nonzero(as_tuple=True)
            result = module(lines[tokens]) * weights[tokens, ranks, None]
            if way == 0:
                total.index_add_(0, tokens, result)
            elif way == 1:
                total[tokens] += result
            else:  # these mix the rows for most batches, but not for all
                total = total.index_add(
                    0, *((tokens.flip(0), result) if way == 2 else (tokens, result.cumsum(0)))
                )
        return total.view_as(x).transpose(0, 1) if is_time_first else total.view_as(x)

    return forward


@stage
def on_gathered_tokens(case):
    module = case.add(case.random.choice([nn.Linear(case.width, case.width), nn.PReLU()]))
    order, way = torch.randperm(case.rows * case.tokens), case.random.randrange(3)

    def forward(x):
        lines = module(x.flatten(0, 1)[order])
        if way == 0:
            return lines[order.argsort()].view_as(x)
        return (
            torch.empty_like(lines)
            .index_copy_(0, order if way == 1 else order.roll(1), lines)
            .view_as(x)
        )

    return forward


stage(derived_weight, experts, on_gathered_tokens)


@stage
def written_in_place(case):
    orders = [case.random.choice([(0, 1, 2), (0, 1, 2), (0, 2, 1), (1, 0, 2)]) for _ in range(2)]
    index = tuple(case.random.choice([slice(None)] * 3 + [slice(1, None), 0]) for _ in range(3))
    copies = case.random.random() < 0.5

    def forward(x):
        result, values = x * 1, x.permute(orders[1]).sin()
        view = result.permute(orders[0])
        values = values.reshape(view.shape)[index]
        values = values[0] if values.ndim > 1 and not copies and orders[1][1] == 2 else values
        view[index].copy_(values) if copies else view.__setitem__(index, values)
        return result

    return forward


@stage
def in_chunks(case):
    module, size = case.add(nn.Linear(case.width, case.width)), case.random.randint(1, 9)
    step = case.random.choice([1, 1, -1])
    return lambda x: torch.cat([*map(module, x.flatten(0, 1).split(size))][::step]).view_as(x)


@stage
def positions(case):
    table = case.add(nn.Embedding(case.tokens, case.width))
    is_used_whole = case.random.random() < 0.5

    def forward(x):
        places = table(torch.arange(case.tokens))
        return x + places + (x @ places.T @ places if is_used_whole else 0)

    return forward


@stage
def lookup_of_each_row(case):
    table, is_used_whole = case.add(nn.Embedding(7, case.width)), case.random.random() < 0.6

    def forward(x):
        own = table(case.ids[:, :1])
        return x * own + ((own * x[:, :1]).sum(-1, keepdim=True) if is_used_whole else 0)

    return forward


@stage
def checkpointed(case):
    module, counter = layer(case), case.add(nn.Module())
    counter.register_buffer("total", torch.zeros(()))

    def forward(x):
        counter.total = counter.total + x.detach().mean()
        return F.dropout(module(x), 0.2).sin()

    return lambda x: checkpoint(forward, x, use_reentrant=False)


@stage
def function(case):
    kind, honest = case.random.choice(
        [
            (Overwriting, "rowwise"),
            (Counting, "rowwise"),
            (Reversal, "rowwise"),
            (Reversal, "repeatable"),
            (Flipping, "repeatable"),
        ]
    )
    promise = case.random.choice([honest] * 4 + [None] + ["repeatable"] * (kind is Overwriting))
    if promise:
        case.trust.setdefault(kind.__name__, promise)
    case.may_be_refused |= promise != "repeatable" or kind is not Flipping
    if case.is_reference:
        return kind.in_torch
    return lambda x: kind.apply(x * 1, case.calls)


stage(function)
CHANGES = [None, None, torch.neg, lambda g: g - g.mean(0), lambda g: g.flip(0), torch.Tensor.neg_]


def hook_of(case, change):
    def hook(grad):
        if grad is not None:
            case.calls.append(grad.clone())
            return change and change(grad)

    return hook


@stage
def hooked(case):
    change, way = case.random.choice(CHANGES), case.random.choice(["tensor", "pre", "post", "once"])
    hook, module = hook_of(case, change), layer(case) if case.random.random() < 0.5 else torch.sin

    def on_node(grads, *_):
        return None if (new := hook(grads[0])) is None else (new, *grads[1:])

    def forward(x):
        x = module(x)
        x = x * 1 if way == "post" else x
        if not x.requires_grad:
            return x * 1
        if way == "tensor" or (way == "once" and case.is_reference):
            x.register_hook(hook)
        elif way == "once":
            handle = x.register_hook(lambda grad: (handle.remove(), hook(grad))[1])
        else:
            (x.grad_fn.register_prehook if way == "pre" else x.grad_fn.register_hook)(on_node)
        return x * 1

    return forward


stage(hooked)


@stage
def hooked_module(case):
    module, change = case.add(nn.Linear(case.width, case.width)), case.random.choice(CHANGES[:4])
    hook = hook_of(case, change)
    if case.random.random() < 0.5:
        module.weight.register_hook(hook)
    else:
        module.register_full_backward_pre_hook(
            lambda _, grads: None if (new := hook(grads[0])) is None else (new,)
        )
    return module


# Each gives a function from the hidden states to an output, and to the row of each of its lines.
@output
def features(case):
    return lambda x: (x, case.every_row)


@output
def one_value_a_row(case):
    head = case.add(nn.Linear(case.width, 1))
    return lambda x: (head(x[:, 0])[:, 0], case.every_row)


@output
def last_token(case):
    return lambda x: (x[torch.arange(case.rows), case.ids[:, 0] % case.tokens], case.every_row)


@output
def masked_tokens(case):
    head, way = case.add(nn.Linear(case.width, 2)), case.random.randrange(5)
    count = case.random.choice([case.rows, case.rows, case.rows + 1, case.rows - 1])
    mask = (torch.randperm(case.rows * case.tokens) < count).view(case.rows, -1)
    rows, places = mask.nonzero(as_tuple=True)
    flat = rows * case.tokens + places
    pick = [
        lambda x: x[mask],
        lambda x: x.flatten(0, 1)[mask.flatten()],
        lambda x: x[rows, places],
        lambda x: x.flatten(0, 1).index_select(0, flat),
        lambda x: torch.cat([own[marks] for own, marks in zip(x, mask, strict=True)]),
    ][way]
    is_frozen = case.random.random() < 0.3
    case.may_be_refused = True
    return lambda x: (head(pick(x.detach() if is_frozen else x)).tanh(), rows)


@output
def lines_that_go_on(case):
    """Its lines are tokens, as a router's are. The model's forward pass uses them further."""
    router, case.may_be_refused = case.add(nn.Linear(case.width, case.width)), True
    return lambda x: (router(x.flatten(0, 1)), case.every_row.repeat_interleave(case.tokens))


@output
def mean_of_units(case):
    head = case.add(nn.Linear(case.width, case.random.choice([case.rows, 2])))
    case.must_be_refused = True
    return lambda x: (head(x).softmax(-1).mean((0, 1)), None)


class Case(nn.Module):
    """The reference has plain torch for each Function, and gives the loss a copy of each output."""

    def __init__(self, seed, is_reference=False):
        super().__init__()
        torch.manual_seed(seed)
        self.random = choose = random.Random(seed)
        self.is_reference, self.parts, self.calls, self.trust = (
            is_reference,
            nn.ModuleList(),
            [],
            {},
        )
        self.may_be_refused = self.must_be_refused = False
        self.rows = choose.choice([3, 4, 4, 6])
        self.tokens, self.width = (choose.choice([self.rows, self.rows, 2, 4, 5]) for _ in "td")
        self.every_row, self.ids = (
            torch.arange(self.rows),
            torch.randint(7, (self.rows, self.tokens)),
        )
        self.labels = [0, 1, *choose.choices([0, 1, 2, 3, -100], k=self.rows - 2)]
        choose.shuffle(self.labels)
        self.words = nn.Embedding(7, self.width)
        self.stages = [
            (choose.choice(STAGES)(self), choose.random() < 0.4)
            for _ in range(choose.randint(1, 4))
        ]
        self.further = {
            choose.randrange(len(self.stages) + 1): choose.choice(
                [*OUTPUTS, features, one_value_a_row]
            )
            for _ in range(choose.choice([0, 0, 1, 2]))
        }
        self.further = {place: make(self) for place, make in self.further.items()}
        self.output_hook = choose.choice(
            [None] * 4 + [hook_of(self, None), hook_of(self, torch.neg)]
        )
        self.head = nn.Linear(self.tokens * self.width, choose.choice([self.rows, 3]))
        self.term = choose.choice([None] * 5 + ["penalty", "anchor"] * 4)
        if choose.random() < 0.06:
            self.term = choose.choice(["hidden", "weights"])
        self.must_be_refused |= self.term in ("hidden", "weights")
        self.loss_calls, self.keeps = choose.random() < 0.2, choose.random() < 0.5
        self.double()
        self.anchor = torch.randn_like(self.head.weight)

    def add(self, module):
        self.parts.append(module)
        return module

    def forward(self, ids):
        self.hidden = self.words(ids)
        x, outputs = 2 * self.hidden, []
        for place in range(len(self.stages) + 1):
            if place in self.further:
                outputs.append(self.further[place](x))
                if self.output_hook:
                    outputs[-1][0].register_hook(self.output_hook)
                if outputs[-1][0].shape == x.flatten(0, 1).shape:
                    x = x + outputs[-1][0].view_as(x)
            if place < len(self.stages):
                operation, is_residual = self.stages[place]
                x = (x + operation(x) if is_residual else operation(x)).tanh()
        outputs.append((self.head(x.flatten(1)), self.every_row))
        self.rows_of_lines = [rows for _, rows in outputs]
        return [own.clone() if self.is_reference else own for own, _ in outputs]

    def loss(self):
        outputs = self(self.ids)
        terms = [own.sin() for own in outputs]
        if self.loss_calls and not self.is_reference:
            terms = [Counting.apply(term, self.calls) for term in terms]
        loss = sum(term.square().mean() + term.mean().exp() for term in terms)
        if self.term == "penalty":
            weights = (getattr(module, "weight", None) for module in self.modules())
            loss = loss + 0.1 * sum(w.square().sum() for w in weights if torch.is_tensor(w))
        elif self.term == "anchor":
            loss = loss + (self.anchor.abs() * (self.head.weight - self.anchor) ** 2).mean()
        elif self.term == "hidden":
            loss = loss + self.hidden.square().mean()
        elif self.term == "weights":
            loss = loss + (outputs[-1] @ self.head.weight).square().mean()
        return outputs, loss


def class_gradients(case):
    outputs, loss = case.loss()
    outer = torch.autograd.grad(loss, outputs, retain_graph=True)
    parameters, labels = (
        [p for p in case.parameters() if p.requires_grad],
        torch.tensor(case.labels),
    )
    found = []
    for label in sorted(set(case.labels) - {-100}):
        seeds = [whole.clone() for whole in outer]
        for seed, rows in zip(seeds, case.rows_of_lines, strict=True):
            seed[labels[rows] != label] = 0
        found.append(
            torch.autograd.grad(
                outputs, parameters, seeds, retain_graph=True, materialize_grads=True
            )
        )
    return reference.flatten(found)


def effects(case):
    return [p.grad for p in case.parameters()], list(case.buffers()), case.calls, torch.rand(2)


def try_seed(seed):
    """Return the outcome, or fail if the step has changed or a number is wrong."""
    case = Case(seed)
    monitor = AccordanceMonitor(case, keep_gradients=case.keeps, class_pairs=True, trust=case.trust)
    refusal = None
    try:
        with monitor(case.labels):
            case.loss()[1].backward()
    except ValueError as error:
        refusal = error
    is_early = refusal and all(p.grad is None for p in case.parameters())
    found, plain = effects(case), Case(seed)
    loss = plain.loss()[1]
    if not is_early:
        loss.backward()
    torch.testing.assert_close(found, effects(plain), rtol=1e-9, atol=1e-9)
    if refusal:
        is_ambiguous = case.tokens == case.rows and "rows first" in str(refusal)
        if not (case.may_be_refused or case.must_be_refused or is_ambiguous):
            raise refusal
        assert monitor.metrics() == {"measured_steps": 0, "skipped_steps": 1}
        return "refused before the pass" if is_early else "refused after the pass"
    assert not case.must_be_refused
    expected = class_gradients(Case(seed, is_reference=True))
    if case.keeps:
        kept = [[*gradient.values()] for gradient in monitor.grads]
        shaped = [p for p in case.parameters() if p.requires_grad]
        flat = reference.flatten([*kept, shaped])[:-1]
        # A false promise is noticed only by the check, and so only beyond the check's tolerance.
        is_false = case.trust.get("Overwriting") == "repeatable"
        torch.testing.assert_close(flat, expected, rtol=1e-8, atol=1e-7 if is_false else 1e-9)
    assert monitor.metrics()["measured_steps"] == 1
    if expected.norm(dim=1).min() > 1e-7:
        pairs = [list(row.values()) for row in monitor.class_pairs.values()]
        reference.assert_near(reference.cosines(expected), pairs, 1e-6)
    return "measured by masked passes" if "masked" in monitor.explain() else "measured the fast way"


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "The monitor takes")
    outcomes = collections.Counter()
    for seed in range(*map(int, sys.argv[1:])):
        try:
            outcomes[try_seed(seed)] += 1
        except Exception as error:
            outcomes["FAILED"] += 1
            print(f"seed {seed}: {type(error).__name__}: {' '.join(str(error).split())[:260]}")
    print(dict(outcomes))
    sys.exit("FAILED" in outcomes)
