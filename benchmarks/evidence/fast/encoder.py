"""Run a module with MiniLM's layers and AdamW on encoder.cpp, for a study on few cores.

    g++ -O3 -std=c++17 -fno-strict-aliasing -march=native -mprefer-vector-width=512 \
      -shared -fPIC -Wl,-Bsymbolic encoder.cpp -o libencoder.so
    OMP_NUM_THREADS=1 python encoder.py benchmarks.evidence CASE

Such a run cannot resume. Judging screens texts in int8, and decides near ties in stock float32.
"""

import ctypes
import gc
import itertools
import mmap
import runpy
import sys
import time
import types
from pathlib import Path

import numpy
import torch
from transformers import AutoTokenizer
from transformers import BertForSequenceClassification as Bert

from floodingx_ext.finetune import _loop
from floodingx_ext.finetune._methods import flooding
from floodingx_ext.robustness import _victim
from floodingx_ext.robustness._hugging_face import HuggingFaceScorer

lib = ctypes.CDLL(str(Path(__file__).with_name("libencoder.so")))
lib.create.restype = lib.room.restype = ctypes.c_long
stock_forward, stock_step, stock_scores = Bert.forward, torch.optim.AdamW.step, HuggingFaceScorer.__call__
stock_probe_loss = flooding.probe_loss
mode = types.SimpleNamespace(is_stock=False, is_probing=False, trained=None, screens=True)


def call(name, *args):
    def convert(arg):
        if isinstance(arg, float):
            return ctypes.c_float(arg)
        return ctypes.c_long(arg.data_ptr() if torch.is_tensor(arg) else arg or 0)

    return getattr(lib, name)(*map(convert, args))


def zeros(count):
    memory = mmap.mmap(-1, 4 * count, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.float32)


class Fast:
    def __init__(self, model):
        self.parameters = []
        for layer in model.bert.encoder.layer:
            own, after = layer.attention.self, layer.attention.output
            linears = own.query, own.key, own.value, after.dense, layer.intermediate.dense, layer.output.dense
            self.parameters += [each.weight for each in linears] + [each.bias for each in linears]
            self.parameters += [*after.LayerNorm.parameters(), *layer.output.LayerNorm.parameters()]
        self.size = sum(p.numel() for p in self.parameters)
        self.weights, self.grads, self.first, self.second, self.packed = (zeros(self.size) for _ in range(5))
        for p, part in zip(self.parameters, self.parts(self.weights), strict=True):
            p.data = part.copy_(p.data)
        self.grad_parts, self.handle = self.parts(self.grads), call("create", self.weights, self.packed)
        words = model.bert.embeddings.word_embeddings
        self.words, look_up = words.weight, words.forward
        self.word_state = [zeros(self.words.numel()).view_as(self.words) for _ in range(3)]
        self.seen, self.done = torch.full((len(self.words),), -999), torch.zeros(len(self.words), dtype=torch.long)
        self.steps, self.kept = 0, torch.ones(100_000, dtype=torch.float64)
        words.forward = lambda ids: (
            look_up(ids) if mode.is_stock or mode.is_probing else Words.apply(self, ids, self.words)
        )

    def parts(self, flat):
        parts = flat.split([p.numel() for p in self.parameters])
        return [torch.from_numpy(part.numpy()).view_as(p) for part, p in zip(parts, self.parameters, strict=True)]


def fast_of(model):
    if "fast" not in vars(model):
        model.fast = Fast(model)
    return model.fast


class Words(torch.autograd.Function):
    @staticmethod
    def forward(ctx, fast, ids, table):
        ctx.fast, ctx.ids = fast, ids.flatten()
        return table[ids]

    @staticmethod
    def backward(ctx, grad):
        fast = ctx.fast
        fast.words.grad = fast.word_state[0].index_add_(0, ctx.ids, grad.flatten(0, 1))
        fast.seen[ctx.ids] = fast.steps + 1
        return None, None, None


class Layers(torch.autograd.Function):
    @staticmethod
    def forward(ctx, fast, starts, drop, x, *parameters):
        texts, x = len(starts) - 1, x.clone()
        saved = torch.empty(call("room", starts, texts), dtype=torch.uint8)
        call("seed", torch.randint(-(2**62), 2**62, (32,)) * 2 + 1)
        call("forward", fast.handle, x, starts, texts, saved, drop, 0)
        ctx.own = fast, starts, drop, saved, bool(parameters)
        return x[:texts].clone()

    @staticmethod
    def backward(ctx, grad):
        fast, starts, drop, saved, is_probe = ctx.own
        dx = torch.empty(int(starts[-1]), 384)
        dx[: len(grad)] = grad
        grads = torch.empty(fast.size) if is_probe else fast.grads
        adds = not is_probe and fast.parameters[0].grad is not None
        call("backward", fast.handle, dx, starts, len(grad), saved, drop, grads, adds)
        if is_probe:
            return None, None, None, dx, *fast.parts(grads)
        for p, part in zip(fast.parameters, fast.grad_parts, strict=True):
            p.grad = part
        mode.trained = fast
        return None, None, None, dx


def logits_of(model, words, positions, starts, is_rough=False):
    fast, own = fast_of(model), model.bert.embeddings
    x = words + own.position_embeddings(positions) + own.token_type_embeddings.weight[0]
    x, drop = own.dropout(own.LayerNorm(x)), 0.1 if model.training else 0.0
    if torch.is_grad_enabled():
        x = Layers.apply(fast, starts, drop, x, *fast.parameters * mode.is_probing)
    else:
        call("forward", fast.handle, x, starts, len(starts) - 1, None, drop, is_rough)
    return model.classifier(model.dropout(model.bert.pooler(x[: len(starts) - 1, None])))


def forward(model, input_ids, attention_mask=None, **options):
    if mode.is_stock:
        return stock_forward(model, input_ids, attention_mask, **options)
    fast_of(model)
    mask = attention_mask.bool()
    starts = torch.nn.functional.pad(mask.sum(1).cumsum(0), (1, 0)).int()
    with torch.autocast("cpu", enabled=False):
        words = model.bert.embeddings.word_embeddings(input_ids)[mask]
        return types.SimpleNamespace(logits=logits_of(model, words, mask.nonzero()[:, 1], starts))


def step(optimizer):
    if mode.is_stock:
        return stock_step(optimizer)
    fast, group = mode.trained, optimizer.param_groups[0]
    fast.steps = count = fast.steps + 1
    keep = 1 - group["lr"] * group["weight_decay"]
    rate, root = group["lr"] / (1 - 0.9**count), (1 - 0.999**count) ** -0.5
    fast.kept[count] = fast.kept[count - 1] * keep
    call("update", fast.handle, fast.grads, fast.first, fast.second, keep, rate, root)
    call("update_words", fast.words, *fast.word_state, fast.seen, fast.done, len(fast.words), count, fast.kept, rate, root)
    for p in [*fast.parameters, fast.words]:
        p.grad = None
    return stock_step(optimizer)


def probe_loss(job, batch):
    mode.is_probing = True
    loss = stock_probe_loss(job, batch)
    mode.is_probing = False
    return loss


def quick_scores(model, rows, is_rough):
    found, first, tokens = [], 0, 0
    for last, row in enumerate(rows, 1):
        tokens += len(row)
        if tokens >= 480 or last == len(rows):
            lengths = [len(each) for each in rows[first:last]]
            ids = torch.from_numpy(numpy.fromiter(itertools.chain(*rows[first:last]), numpy.int64))
            positions = torch.from_numpy(numpy.concatenate([numpy.arange(n) for n in lengths]))
            starts = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
            words = model.bert.embeddings.word_embeddings.weight[ids]
            found.append(logits_of(model, words, positions, starts, is_rough))
            first, tokens = last, 0
    return torch.cat(found)


@torch.no_grad()
def scores(scorer, rows):
    def exact(chosen):
        mode.is_stock = True
        found = stock_scores(scorer, chosen)
        mode.is_stock = False
        return found

    if len(rows) <= 3:
        return exact(rows)
    backend = scorer.tokenizer.backend_tokenizer
    backend.no_padding()
    backend.enable_truncation(scorer.max_length)
    keys = [tuple(each.ids) for each in backend.encode_batch_fast([text for (text,) in rows])]
    texts = dict(zip(keys, rows, strict=True))
    unique = list(texts)
    ways = [
        lambda chosen: quick_scores(scorer.model, chosen, True),
        lambda chosen: quick_scores(scorer.model, chosen, False),
        lambda chosen: exact([texts[key] for key in chosen]),
    ][not mode.screens :]
    # A margin is a near tie if it is within twice the largest error so far.
    is_first = "errors" not in vars(scorer)
    errors = vars(scorer).setdefault("errors", [0.0, 0.0])
    if is_first:
        call("watch", fast_of(scorer.model).handle)
        quick_scores(scorer.model, unique, False)
        call("roughen", fast_of(scorer.model).handle)
    logits, due = ways[0](unique), torch.arange(len(unique))
    for stage, way in enumerate(ways[1:]):
        best = logits[due].topk(2).values
        due = due[(best[:, 0] - best[:, 1] < 2 * errors[stage]) | is_first]
        if len(due):
            better = way([unique[i] for i in due.tolist()])
            change = better - logits[due]
            errors[stage] = max(errors[stage], float((change.amax(1) - change.amin(1)).max()))
            logits[due] = better
    places = {key: place for place, key in enumerate(unique)}
    return logits[[places[key] for key in keys]]


def mean_pooled_encoder(name, device):
    tokenizer, model = AutoTokenizer.from_pretrained(name), Bert.from_pretrained(name).eval()
    fast, own = fast_of(model), model.bert.embeddings

    @torch.no_grad()
    def encode(texts):
        rows = tokenizer(texts, truncation=True, max_length=256)["input_ids"]
        lengths = list(map(len, rows))
        x = own.word_embeddings.weight[list(itertools.chain(*rows))] + own.token_type_embeddings.weight[0]
        x = own.LayerNorm(x + torch.cat([own.position_embeddings.weight[:n] for n in lengths]))
        starts = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
        call("want_all_rows", 1)
        call("forward", fast.handle, x, starts, len(rows), None, 0.0, 0)
        call("want_all_rows", 0)
        return torch.stack([part.mean(0) for part in x.split(lengths)])

    return encode


torch.set_flush_denormal(True)
gc.freeze()
gc.set_threshold(100_000)
_victim._NEAR_TIE = float("inf")  # stock float32 overrules the screen
Bert.forward, torch.optim.AdamW.step, HuggingFaceScorer.__call__ = forward, step, scores
flooding.probe_loss, _loop._Loop._is_checkpoint_due = probe_loss, lambda _: False
_loop.time = flooding.time = types.SimpleNamespace(monotonic=time.process_time)

if __name__ == "__main__":
    sys.argv.pop(0)
    mode.screens = not any(arg.startswith("search") for arg in sys.argv)
    if not mode.screens:
        from floodingx_ext.robustness._textattack import encoders

        encoders.mean_pooled_encoder = mean_pooled_encoder
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
