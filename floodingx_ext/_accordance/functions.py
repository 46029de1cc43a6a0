"""Gradient accordance, and the Gram and cosine matrices behind it."""

import torch
from torch import Tensor

from floodingx_ext._accordance.dispatch import run
from floodingx_ext._accordance.extension import native
from floodingx_ext._accordance.forms import BY_LABEL_HINT, Gradients, Grads, parse
from floodingx_ext._accordance.labels import Labels, pairable_indices
from floodingx_ext._accordance.plain import MAX_MATRIX_GRADIENTS
from floodingx_ext._utils import uncompiled


def accordance(grads: Grads, labels: Labels, *, batches: Labels | None = None) -> Tensor:
    """Return the mean cosine between gradients of different classes, as a 0-d tensor.

    ``grads`` holds G gradients: a sequence of sequences or dicts of tensors, a dict of tensors
    with one row per gradient, one ``[G, ...]`` tensor, or a sequence of G tensors. ``labels``
    gives each gradient's class. With ``batches``, only pairs from different batches count.

    Every pair of classes weighs the same, however many gradients each has. A zero gradient has
    cosine 0 with everything; inf or NaN anywhere gives NaN.

    >>> grads = torch.tensor([[1.0, 0.0], [0.0, 2.0], [-3.0, 0.0]])
    >>> accordance(grads, ["good", "good", "bad"])
    tensor(-0.5000)
    """
    if torch.compiler.is_compiling():
        return uncompiled(accordance, grads, labels, batches=batches)
    gradients = parse(grads)
    classes = pairable_indices(gradients, labels, "labels")
    batch_ids = [] if batches is None else pairable_indices(gradients, batches, "batches")
    return run(gradients, lambda backend: backend.accordance(classes, batch_ids)).squeeze()


def gram(grads: Grads, *, per_parameter: bool = False) -> Tensor:
    """Return all dot products between the gradients: float64, ``[G, G]`` or ``[T, G, G]``.

    ``grads`` is as for :func:`accordance`, with G at most 8,192. The row and column of a
    gradient that holds inf or NaN are NaN.

    >>> gram(torch.tensor([[1.0, 2.0], [3.0, 0.0]]))
    tensor([[5., 3.],
            [3., 9.]], dtype=torch.float64)
    """
    if torch.compiler.is_compiling():
        return uncompiled(gram, grads, per_parameter=per_parameter)
    return _matrix(parse(grads), normalised=False, per_parameter=bool(per_parameter))


def cosine_matrix(grads: Grads, *, per_parameter: bool = False) -> Tensor:
    """Return all cosines between the gradients: ``[G, G]`` or ``[T, G, G]``.

    ``grads`` is as for :func:`accordance`, with G at most 8,192. There is no epsilon: a tiny
    gradient keeps its direction, and a zero gradient has cosine 0 even with itself.

    >>> cosine_matrix(torch.tensor([[3e-30, 4e-30], [1.0, 0.0], [0.0, 0.0]]))
    tensor([[1.0000, 0.6000, 0.0000],
            [0.6000, 1.0000, 0.0000],
            [0.0000, 0.0000, 0.0000]])
    """
    if torch.compiler.is_compiling():
        return uncompiled(cosine_matrix, grads, per_parameter=per_parameter)
    return _matrix(parse(grads), normalised=True, per_parameter=bool(per_parameter))


def _matrix(gradients: Gradients, *, normalised: bool, per_parameter: bool) -> Tensor:
    count = gradients.size
    if count > MAX_MATRIX_GRADIENTS:
        is_dict = gradients.stacked and gradients.keys is not None
        raise ValueError(
            f"grads holds {count:,} gradients, but a [G, G] result is limited to "
            f"{MAX_MATRIX_GRADIENTS:,}. "
            + (BY_LABEL_HINT if is_dict else "accordance itself has no such limit.")
        )
    if per_parameter and gradients.parameters * count * count > native.MAX_MATRIX_VALUES:
        raise ValueError(
            f"per_parameter=True on these grads would give [{gradients.parameters}, {count}, "
            f"{count}] values, but the limit is {native.MAX_MATRIX_VALUES:,}. "
            "Pass fewer parameters at a time."
        )
    values = run(gradients, lambda b: b.matrix(normalised=normalised, per_parameter=per_parameter))
    return values.view(-1, count, count) if per_parameter else values.view(count, count)
