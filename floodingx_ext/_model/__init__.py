"""What the monitor, the probe and flooding share about a model's parameters, state and batches."""

from floodingx_ext._model.batches import (
    IGNORED,
    LabelField,
    labels_of,
    moved,
    rows_by_class,
    take_rows,
)
from floodingx_ext._model.boundaries import Trail
from floodingx_ext._model.isolation import (
    borrowed,
    buffers_kept,
    random_state_kept,
    ready_to_probe,
    running_statistics_kept,
    with_eager_gradients,
)
from floodingx_ext._model.parameters import (
    Groups,
    Parameters,
    Patterns,
    names_by_group,
    trainable_parameters,
    unwrapped,
    watched_parameters,
)
