"""What the monitor, the probe and flooding share about a model's parameters, state and batches."""

from floodingx_ext._model.batches import (
    IGNORED,
    LABELS_ADVICE,
    LabelField,
    label_field,
    labels_of,
    moved,
    rows_by_class,
    take_rows,
)
from floodingx_ext._model.boundaries import Trail, parameters_of
from floodingx_ext._model.isolation import (
    borrowed,
    buffers_kept,
    random_state_kept,
    ready_to_probe,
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
