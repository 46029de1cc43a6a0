"""Losses of ``(logits, labels, row weights)``, as people write them."""

import torch
import torch.nn.functional as F

CLASS_WEIGHTS = torch.tensor([1.0, 9.0, 0.0])


def per_row(z, y):
    return F.cross_entropy(z, y, reduction="none")


def weighted(z, y, **options):
    return F.cross_entropy(z, y, CLASS_WEIGHTS.to(z), **options)


JOINABLE = {
    "plain": lambda z, y, w: F.cross_entropy(z, y).mean(),
    "class weights": lambda z, y, w: weighted(z, y),
    "smoothing": lambda z, y, w: F.cross_entropy(z, y, label_smoothing=0.2),
    "smoothing and class weights": lambda z, y, w: weighted(z, y, label_smoothing=0.2) * 3,
    "row weights over their sum": lambda z, y, w: (per_row(z, y) * w).sum() / w.sum(),
    "row weights in a mean": lambda z, y, w: (per_row(z, y) * w).mean(),
    "masked": lambda z, y, w: per_row(z, y)[y >= 0].mean(),
    "binary": lambda z, y, w: F.binary_cross_entropy_with_logits(z[:, :1], (y[:, None] > 0).to(z)),
    "two plain terms": lambda z, y, w: per_row(z, y).mean() + 0.1 * z.square().mean(),
}
UNLIKE = {"unlike terms": lambda z, y, w: weighted(z, y) + z.square().mean()}
UNREADABLE = {
    "weights divided first": lambda z, y, w: (per_row(z, y) * w / w.sum()).sum(),
    "sum": lambda z, y, w: F.cross_entropy(z, y, reduction="sum"),
    "root": lambda z, y, w: z.square().mean().sqrt(),
}
