"""Floods a training loop, and finds its flood level."""

from floodingx_ext._training.by_class import ClassGradients, class_gradients
from floodingx_ext._training.denominators import Denominator, check_joinable, read_denominator
from floodingx_ext._training.flooding import Flooding, fixed_level
from floodingx_ext._training.level_search import LevelResult, LevelSearch, Reading
from floodingx_ext._training.loss import flood
from floodingx_ext._training.parameters import Patterns
from floodingx_ext._training.plots import draw_search
from floodingx_ext._training.probe import Probe, probe_accordance
from floodingx_ext._training.prober import PROBE_BATCHES, Prober, ShuffledRows, probe_interval
