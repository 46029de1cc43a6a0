"""Each method against its definition, written out in float64 with ``inputs_embeds``."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.linalg import vector_norm

from floodingx_ext.finetune._train.learner import Learner
from floodingx_ext.finetune._train.methods import METHODS, infobert
from floodingx_ext.finetune._train.settings import TRAINING_METHODS
from tests.finetune.helpers import SIZES, VOCABULARY, job_for, make_settings, save_tokenizer

ADVERSARIAL = ["pgd", "freelb", "tavat", "infobert"]


def prepare(model, method, **options):
    job = job_for(model, method, **options | ({"level": 0} if method == "flooding" else {}))
    return METHODS[method](job), job.classifier.encode(job.splits.train, range(8))


def gradients(model):
    return {name: p.grad.double() for name, p in model.named_parameters() if p.grad is not None}


def watch_passes(method):
    """Collect the perturbation of every forward pass."""
    forward, seen = method.classifier.forward, []

    def watched(batch, perturbation=None, **options):
        seen.append(perturbation.detach().clone())
        return forward(batch, perturbation, **options)

    method.classifier.forward = watched
    return seen


class Reference:
    def __init__(self, method, batch):
        self.model, self.batch = copy.deepcopy(method.classifier.model).double(), batch

    def run(self, delta):
        words = self.model.get_input_embeddings()(self.batch["input_ids"])
        others = {name: value for name, value in self.batch.items() if name != "input_ids"}
        return self.model(inputs_embeds=words + delta, output_hidden_states=True, **others)

    def assert_matches(self, method):
        expected = gradients(self.model)
        torch.testing.assert_close(gradients(method.classifier.model), expected, rtol=0, atol=2e-5)


def ascended(delta, gradient, alpha, bound):
    moved = [d + alpha * g / g.norm() for d, g in zip(delta.detach(), gradient, strict=True)]
    return torch.stack([d * min(1, bound / d.norm()) for d in moved])


@pytest.mark.parametrize("name", ["pgd", "freelb"])
def test_pgd_and_freelb_follow_their_definitions(model_without_dropout, name):
    options = {"adv_steps": 3, "adv_step_size": 0.3, "adv_bound": 0.5}
    method, batch = prepare(model_without_dropout, name, **options)
    reference, seen = Reference(method, batch), watch_passes(method)
    method.backward(batch, 1.0)
    delta = seen[0].double()
    for _ in range(3):
        loss = reference.run(delta.requires_grad_()).loss
        (gradient,) = torch.autograd.grad(loss, delta, retain_graph=True)
        if name == "freelb":
            (loss / 3).backward()
        delta = ascended(delta, gradient, 0.3, 0.5)
    if name == "pgd":
        reference.run(delta).loss.backward()
    assert len(seen) == {"pgd": 4, "freelb": 3}[name]
    reference.assert_matches(method)


def test_tavat_follows_its_definition(model_without_dropout):
    method, batch = prepare(model_without_dropout, "tavat", adv_step_size=0.2)
    reference, seen, table = Reference(method, batch), watch_passes(method), method.table.double()
    assert 0.9 < table.abs().max() / (0.2 / math.sqrt(16)) <= 1
    method.backward(batch, 1.0)
    method.finish_step(1, 0.0)
    eta = table[batch["input_ids"]] / table[batch["input_ids"]].norm()
    delta = seen[0] - eta
    for index in range(3):
        (reference.run(delta.requires_grad_() + eta.requires_grad_()).loss / 3).backward()
        if index == 2:
            break
        delta = ascended(delta, delta.grad, 0.2, math.inf)
        eta = eta.detach() + 0.2 * F.normalize(eta.grad, dim=2, eps=1e-30)
        for d, e in zip(delta, eta, strict=True):
            e *= (e.norm(dim=1) / e.norm(dim=1).max())[:, None]
            factor = min(1, 0.5 / (d + e).norm())
            d *= factor
            e *= factor
    reference.assert_matches(method)
    for token, row in zip(batch["input_ids"].flatten(), eta.detach().flatten(0, 1), strict=True):
        table[token] += row
    torch.testing.assert_close(method.table.double(), table, rtol=0, atol=1e-5)


def test_infobert_follows_its_definition(model_without_dropout):
    beta, gamma = 0.02, 0.7
    options = {"adv_steps": 2, "adv_step_size": 0.3, "adv_init": 0}
    method, batch = prepare(
        model_without_dropout, "infobert", info_beta=beta, info_gamma=gamma, **options
    )
    reference, critic = Reference(method, batch), copy.deepcopy(method.critic).double()
    torch.manual_seed(1)
    method.backward(batch, 1.0)

    def score(token, summary):
        return F.softplus(critic.output(critic.hidden(torch.cat([token, summary])).relu()))[0]

    torch.manual_seed(1)
    delta = torch.zeros(*batch["input_ids"].shape, 16, dtype=torch.float64)
    counts = batch["attention_mask"].sum(1).tolist()
    for _ in range(2):
        output = reference.run(delta.requires_grad_())
        h, z = output.hidden_states[0], output.hidden_states[-1][:, 0]
        real = torch.cat([h[row, :count] for row, count in enumerate(counts)])
        partners = real[torch.randint(len(real), (len(real),))]
        regularised = output.loss + beta * ((real - partners).norm(dim=1) ** 2 / 2).mean()
        (gradient,) = torch.autograd.grad(regularised, delta, retain_graph=True)
        pairs = []
        for row, n in enumerate(counts):
            ranked = gradient[row, :n].norm(dim=1).argsort().tolist()
            kept = ranked[math.ceil(n / 2) : math.ceil(9 * n / 10)]
            pairs += [(h[row, token], z[row]) for token in sorted(kept)]
        pairs = [pairs[index] for index in torch.randperm(len(pairs))]
        bounds = []
        for chunk in (pairs[start : start + 8] for start in range(0, len(pairs), 8)):
            matched = sum(score(*pair) for pair in chunk)
            mixed = sum(
                (sum(score(t, s).exp() for t, _ in chunk) / len(chunk)).log() for _, s in chunk
            )
            bounds.append((matched - mixed) / len(chunk))
        ((regularised - gamma * sum(bounds) / len(bounds)) / 2).backward()
        delta = ascended(delta, gradient, 0.3, math.inf)
    reference.assert_matches(method)
    torch.testing.assert_close(gradients(method.critic), gradients(critic), rtol=0, atol=1e-6)


def test_the_optimizer_trains_infoberts_critic(small_model):
    learner = Learner(job_for(small_model, "infobert", warmup="0"), METHODS["infobert"])
    before = learner.method.critic.hidden.weight.clone()
    learner.step()
    assert (learner.method.critic.hidden.weight - before).abs().max() > 1e-5  # decay gives 1e-7


@pytest.mark.parametrize(
    ("count", "ranks"), [(1, []), (3, [2]), (10, [5, 6, 7, 8]), (11, [6, 7, 8, 9])]
)
def test_anchors_by_hand(count, ranks):
    is_real = (torch.arange(12) < count)[None]
    assert (
        infobert.anchors(torch.arange(12.0)[None] * is_real, is_real)[0]
        .nonzero()
        .flatten()
        .tolist()
        == ranks
    )


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("name", ADVERSARIAL)
def test_the_perturbation_raises_the_loss_and_keeps_its_bound(
    model_without_dropout, name, precision
):
    options = {"adv_steps": 4, "adv_step_size": 0.1, "adv_bound": 0.15, "precision": precision}
    method, batch = prepare(model_without_dropout, name, **options)
    reference, seen = Reference(method, batch), watch_passes(method)
    method.backward(batch, 0.125)

    def losses(delta):
        return F.cross_entropy(reference.run(delta).logits, batch["labels"], reduction="none")

    assert (losses(seen[-1]) > losses(0)).all()
    assert losses(seen[-1]).mean() > losses(seen[0]).mean() + 1e-3
    lengths = vector_norm(seen[-1], dim=(1, 2))
    assert lengths.max() == pytest.approx(0.15, abs=1e-6)


def test_the_start_is_uniform_scaled_by_length_and_zero_on_padding(small_model):
    method, batch = prepare(small_model, "pgd")
    delta, mask = method.start(batch), batch["attention_mask"].bool()
    assert (~mask).any()
    assert (delta[~mask] == 0).all()
    unit = (delta * (mask.sum(1) * 16).sqrt()[:, None, None] / 0.05)[mask]
    assert unit.abs().max() <= 1
    assert (unit.mean().item(), unit.var().item()) == pytest.approx((0, 1 / 3), abs=0.04)


@pytest.mark.parametrize("name", ADVERSARIAL)
def test_with_no_perturbation_it_is_plain_training(model_without_dropout, name):
    off = {"info_beta": 0, "info_gamma": 0} if name == "infobert" else {}
    method, batch = prepare(model_without_dropout, name, adv_init=0, adv_step_size=0, **off)
    reference = Reference(method, batch)
    loss = reference.run(0).loss
    (loss / 4).backward()
    assert method.backward(batch, 0.25).item() == pytest.approx(loss.item())
    reference.assert_matches(method)


@pytest.mark.parametrize("name", TRAINING_METHODS)
def test_both_sentences_and_their_segments_reach_the_model(small_model, name):
    options = {
        "flooding": {"level": 0.1},
        "flooding-x": {"probe_every": 1},
        "consistency": {"edits": 1e-9, "edit_kind": "typos"},
    }.get(name, {})
    job = job_for(small_model, name, **options)
    learner, seen = Learner(job, METHODS[name]), set()

    def collect(_, __, inputs):
        fields = (inputs[key] for key in ("input_ids", "token_type_ids", "attention_mask"))
        for ids, segments, mask in zip(*fields, strict=True):
            words = [[VOCABULARY[i] for i in ids[(segments == s) & (mask == 1)]] for s in (0, 1)]
            seen.add((" ".join(words[0][1:-1]), " ".join(words[1][:-1])))

    job.classifier.model.register_forward_pre_hook(collect, with_kwargs=True)
    learner.step()
    assert seen == set(job.splits.train.texts)


ARCHITECTURES = {
    "roberta": SIZES | {"pad_token_id": 0},
    "albert": SIZES | {"embedding_size": 8},
    "distilbert": {"dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": 32},
    "gpt2": {"n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": 2, "eos_token_id": 3},
    "xlnet": {"d_model": 16, "n_layer": 1, "n_head": 2, "d_head": 8, "d_inner": 32},
    "bart": {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "eos_token_id": 3},
}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_other_architectures(tmp_path, architecture):
    options = {"vocab_size": len(VOCABULARY), **ARCHITECTURES[architecture]}
    config = transformers.AutoConfig.for_model(architecture, **options)
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    for name in ADVERSARIAL:
        method, batch = prepare(tmp_path, name, adv_init=0, adv_step_size=0.01)
        classifier = method.classifier
        classifier.model.eval()
        clean = classifier.loss(batch).item()
        assert classifier.loss(batch, method.start(batch)).item() == clean
        assert method.backward(batch, 1.0).item() > clean


def test_a_model_that_pads_its_own_input_is_refused_not_left_unperturbed(tmp_path):
    options = {"vocab_size": len(VOCABULARY), "attention_window": 32, "pad_token_id": 0, **SIZES}
    transformers.LongformerModel(transformers.LongformerConfig(**options)).save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    method, batch = prepare(tmp_path, "freelb")
    with pytest.raises(ValueError, match="cannot be perturbed"):
        method.backward(batch, 1.0)


def test_the_papers_defaults():
    def row(method):
        s = make_settings(method)
        names = ("adv_steps", "adv_step_size", "adv_init", "adv_bound")
        ascent = (s.applicable().get(name, 0) for name in names)
        return (*ascent, s.batch_size, s.epochs, s.warmup, s.weight_decay, s.clip, s.learning_rate)

    assert row("plain") == row("flooding-x") == (0, 0, 0, 0, 32, 10, "10%", 0.01, 0, 2e-5)
    assert row("pgd") == (3, 0.03, 0.05, 0, 32, 6, "500", 1e-6, 1, 2e-5)
    assert row("freelb") == (5, 0.03, 0.05, 0, 32, 10, "10%", 0.01, 1, 2e-5)
    assert row("tavat") == (3, 0.03, 0.2, 0.5, 16, 5, "500", 1e-6, 1, 2e-5)
    assert row("infobert") == (3, 0.04, 0.08, 0, 16, 5, "500", 0.01, 1, 2e-5)
