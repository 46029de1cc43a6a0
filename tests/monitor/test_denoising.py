"""``denoise=True``, on a model whose rows are their own gradients."""

import copy
import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from benchmarks import denoising
from floodingx_ext import AccordanceMonitor
from tests.models import make_batch, make_model

WIDTH = 12
MEANS = torch.randn(3, WIDTH, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def batches(labels_of, steps, noise=1.0):
    generator = torch.Generator().manual_seed(1)
    for _ in range(steps):
        y = labels_of(generator)
        yield MEANS[y.clamp(min=0)] + noise * torch.randn(len(y), WIDTH, generator=generator), y


def fixed(*labels):
    return lambda _: torch.tensor(labels)


def watched(steps, parts=1, scale=lambda step: 1, name=lambda y: y):
    model = torch.nn.Linear(WIDTH, 1, bias=False).double()
    monitor = AccordanceMonitor(model, denoise=True, class_pairs=True)
    for step, (x, y) in enumerate(steps):
        for part, rows in enumerate(torch.arange(len(y)).chunk(parts), 1):
            with monitor(name(y[rows]), ends_step=part == parts):
                (scale(step) * model(x[rows]).sum() / len(y)).backward()
    return monitor.metrics(), monitor


def test_the_figures_are_those_of_the_definition():
    steps = list(batches(fixed(0, 1, 1, 0, 2, 2, -100, 1, 1, 0, 0), 20))

    def cosine(a, b, steps):
        def square(c):
            return sum(x[y == c][::2].mean(0) @ x[y == c][1::2].mean(0) for x, y in steps)

        products = sum(x[y == a].mean(0) @ x[y == b].mean(0) for x, y in steps)
        return (products / (square(a) * square(b)).sqrt()).item()

    def jackknife(statistic):
        left_out = torch.tensor([statistic(steps[:i] + steps[i + 1 :]) for i in range(20)])
        return pytest.approx(left_out.std().item() * 19 / math.sqrt(20), rel=1e-4)

    def mean(steps):
        return sum(cosine(a, b, steps) for a, b in itertools.combinations(range(3), 2)) / 3

    metrics, monitor = watched(steps)
    assert metrics["denoised_accordance"] == pytest.approx(mean(steps))
    assert metrics["denoised_error"] == jackknife(mean)
    assert monitor.class_pairs[2][0] == pytest.approx(cosine(0, 2, steps))
    assert monitor.class_pair_errors[0][2] == jackknife(lambda own: cosine(0, 2, own))
    assert (monitor.class_pairs[1][1], monitor.class_pair_errors[1][1]) == (1, 0)


@pytest.mark.parametrize("parts", [2, 6])
def test_micro_batches_and_the_labels_names_change_nothing(parts):
    steps = list(batches(fixed(0, 1, 1, 0, 0, 1), 30))
    split, _ = watched(steps, parts, name=lambda y: ["ba"[label] for label in y])
    assert split == pytest.approx(watched(steps)[0])


def test_random_batches_and_a_changing_loss_scale_give_the_truth():
    steps = batches(lambda own: torch.randint(3, (12,), generator=own), 400, noise=2)
    metrics, monitor = watched(steps, scale=lambda step: (-2) ** (step // 150))
    for a, b in itertools.combinations(range(3), 2):
        truth = F.cosine_similarity(MEANS[a], MEANS[b], 0).item()
        assert abs(monitor.class_pairs[a][b] - truth) < 3 * monitor.class_pair_errors[a][b] < 0.3
    variance = 4 * WIDTH + MEANS.var(0, correction=0).sum()
    scale = (variance / MEANS.mean(0).square().sum()).item()
    assert metrics["noise_scale"] == pytest.approx(scale, 0.2)


def test_two_groups_of_the_same_data_agree():
    metrics = denoising.measured(truth=1, rows=16, steps=100, seed=0)
    assert metrics["accordance"] == pytest.approx(16 / (16 + denoising.VARIANCE), abs=0.03)
    assert metrics["denoised_accordance"] > 0.9
    assert metrics["noise_scale"] == pytest.approx(denoising.VARIANCE, 0.15)


@pytest.mark.parametrize(
    ("labels", "steps", "noise"),
    [
        ((0, 0, 1, 1), 0, 1),
        ((0, 0, 1, 1), 9, 0.1),
        ((0, 0, 1, 1), 30, 100),
        ((0, 1), 30, 0.1),
        ((0, 0, 1, 1, 2), 30, 0.1),
        ((0, 0, 0), 30, 0.1),
    ],
)
def test_what_the_steps_cannot_tell_is_nan(labels, steps, noise):
    metrics, monitor = watched(batches(fixed(*labels), steps, noise))
    assert math.isnan(metrics["denoised_accordance"])
    assert math.isnan(metrics["denoised_error"])
    assert all(math.isnan(own[max(labels)]) for own in list(monitor.class_pairs.values())[:-1])


def test_the_step_the_gradients_and_accordance_stay_as_they_are():
    models, found = [model := make_model(), copy.deepcopy(model)], []
    x, y = make_batch([0, 1, 1, 2, 0, 1])
    for model, denoise in zip(models, (False, True), strict=True):
        monitor = AccordanceMonitor(model, denoise=denoise, keep_gradients=True, groups="layers")
        torch.manual_seed(0)
        with monitor(y):
            F.cross_entropy(model(x), y).backward()
        metrics = {k: v for k, v in monitor.metrics().items() if k.startswith("accordance")}
        found.append((monitor.labels, monitor.grads, metrics, [p.grad for p in model.parameters()]))
    torch.testing.assert_close(*found, rtol=1e-5, atol=1e-6)
