"""Floods a training loop, and finds its flood level."""

from floodingx_ext._training.batches import IGNORED, LabelField, labels_of, take_rows
from floodingx_ext._training.boundaries import Trail
from floodingx_ext._training.by_class import class_gradients, rows_by_class
from floodingx_ext._training.flooding import (
    PATIENCE,
    Flooding,
    fixed_level,
    probe_options_given,
    warn_if_unflooded,
)
from floodingx_ext._training.isolation import buffers_kept, random_state_kept
from floodingx_ext._training.level_search import (
    RISE,
    RULES,
    LevelResult,
    LevelSearch,
    Losses,
    level_by_any_rule,
    level_by_rule,
    rule_threshold,
)
from floodingx_ext._training.loss import flood
from floodingx_ext._training.parameters import (
    Groups,
    Patterns,
    names_by_group,
    trainable_parameters,
    watched_parameters,
)
from floodingx_ext._training.plots import draw_accordance, draw_losses, draw_search
from floodingx_ext._training.probe import Probe, probe_accordance
from floodingx_ext._training.prober import (
    PROBE_BATCHES,
    Prober,
    ShuffledRows,
    probe_interval,
    usual_interval,
)
from floodingx_ext._training.reading import Reading
from floodingx_ext._training.split import ClassGradients
