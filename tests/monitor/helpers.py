"""The definition of a class's gradient, by separate masked passes, and a check against it."""

import copy
import itertools
import json
import re

import pytest
import torch
import torch.nn.functional as F

from floodingx_ext import AccordanceMonitor
from floodingx_ext._model import watched_parameters
from tests import reference
from tests.models import assert_same_grads


def masked_gradients(model, outputs, loss, labels, patterns=None, labels_of_lines=None):
    """One list for each sorted class. No output may be computed from another."""
    outer = torch.autograd.grad(loss, outputs, retain_graph=True)
    parameters = list(watched_parameters(model, patterns).values())
    labels = torch.as_tensor(labels).cpu()
    found = []
    for label in sorted(set(labels.flatten().tolist()) - {-100}):
        seeds = [whole.clone() for whole in outer]
        for seed, own in zip(seeds, labels_of_lines or itertools.repeat(labels), strict=False):
            seed[(own != label).to(seed.device)] = 0
        found.append(
            torch.autograd.grad(
                outputs, parameters, seeds, retain_graph=True, materialize_grads=True
            )
        )
    return found


def mean_cosine(gradients):
    return reference.accordance(reference.flatten(gradients), range(len(gradients)))


def classify(*inputs, labels):
    def run(model):
        logits = model(*inputs)
        return [logits], F.cross_entropy(logits.flatten(1), labels.to(logits.device))

    return run


def check(model, run, labels, *, slow=(), tolerance=1e-10, reference_run=None, **options):
    """``run(model)`` returns the outputs and the loss. ``slow`` holds prefixes, or is None."""
    patterns, of_lines = options.get("parameters"), options.pop("labels_of_lines", None)
    plain, masked = copy.deepcopy(model), copy.deepcopy(model)
    torch.manual_seed(1)
    run(plain)[1].backward()
    next_number = torch.rand(())
    torch.manual_seed(1)
    expected = masked_gradients(masked, *(reference_run or run)(masked), labels, patterns, of_lines)
    names = list(watched_parameters(model, patterns))
    for keeps in (False, True):
        watched = copy.deepcopy(model)
        options |= {"class_pairs": True, "groups": {name: name for name in names}}
        monitor = AccordanceMonitor(watched, keep_gradients=keeps, **options)
        torch.manual_seed(1)
        with monitor(labels):
            run(watched)[1].backward()
        assert torch.rand(()) == next_number
        assert_same_grads(watched, plain, rtol=tolerance, atol=tolerance)
        torch.testing.assert_close(*([*m.buffers()] for m in (watched, plain)), rtol=0, atol=0)
        check_metrics(monitor, expected, names, max(tolerance, 1e-8))
        if keeps:
            kept = [[*gradient.values()] for gradient in monitor.grads]
            flat = reference.flatten([*kept, *expected])
            reference.assert_near(flat[: len(kept)], flat[len(kept) :], tolerance)
        if slow is not None:
            assert slow_names(monitor) == {n for n in names if n.startswith(tuple(slow))}
    return monitor


def check_metrics(monitor, expected, names, tolerance):
    metrics, flat = monitor.metrics(), reference.flatten(expected)
    assert abs(metrics["accordance"] - mean_cosine(expected)) < tolerance
    pairs = [list(row.values()) for row in monitor.class_pairs.values()]
    reference.assert_near(reference.cosines(flat), pairs, tolerance)
    for name, parts in zip(names, zip(*expected, strict=True), strict=True):
        # The direction of a gradient that is 0 but for rounding, as a key's bias has, is noise.
        if min(part.to_dense().norm() for part in parts) > flat.norm() * tolerance**0.5:
            own = mean_cosine([[part] for part in parts])
            assert abs(metrics[f"accordance/{name}"] - own) < 10 * tolerance, name


def slow_names(monitor):
    return set(itertools.chain(*(own for way, own in monitor._ways.items() if "masked" in way)))


class Net(torch.nn.Module):
    """A float64 model of the given parts, whose forward pass is ``forward(self, *inputs)``."""

    def __init__(self, forward, **parts):
        super().__init__()
        self._forward = forward
        for name, part in parts.items():
            setattr(self, name, torch.nn.Parameter(part) if torch.is_tensor(part) else part)
        self.double()

    def forward(self, *inputs):
        return self._forward(self, *inputs)


def advised(error, keyword, number=0):
    """Return a value that an error's message shows for one of the monitor's keywords."""
    return {keyword: json.loads(re.findall(rf"{keyword}=([\[{{].*?[\]}}])", str(error))[number])}


def refusal(model, run, labels, match, **options):
    """Return the error of a step that is refused before its backward pass has changed anything."""
    model = copy.deepcopy(model)
    with pytest.raises(ValueError, match=match) as caught:  # noqa: SIM117
        with AccordanceMonitor(model, **options)(labels):
            run(model)[1].backward()
    assert all(parameter.grad is None for parameter in model.parameters())
    return caught.value
