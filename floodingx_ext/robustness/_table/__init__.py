"""A grid of trained and attacked models, and the tables made from it."""

from floodingx_ext.robustness._table.files import CSV, GAINS, LATEX, MARKDOWN
from floodingx_ext.robustness._table.grid import DataPlan, Grid
from floodingx_ext.robustness._table.presets import PAPER_DATASETS, PAPER_METHODS, PRESETS, TWO_RUNS
