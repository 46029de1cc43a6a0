"""Floods a training loop, and finds its flood level."""

from floodingx_ext._flooding.flooding import (
    PATIENCE,
    Flooding,
    fixed_level,
    probe_options_given,
    warn_if_unflooded,
)
from floodingx_ext._flooding.level_search import (
    RISE,
    RULES,
    TURN,
    LevelResult,
    LevelSearch,
    Threshold,
    rule_threshold,
)
from floodingx_ext._flooding.loss import flood
from floodingx_ext._flooding.plots import draw_accordance, draw_losses, draw_search
from floodingx_ext._flooding.prober import (
    PROBE_BATCHES,
    Prober,
    ShuffledRows,
    probe_interval,
    usual_interval,
)
from floodingx_ext._flooding.reading import Reading
from floodingx_ext._flooding.rules import range_in_words
