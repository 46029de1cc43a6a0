"""Attacks on text classifiers, and tables of the results. Needs the extra ``[attack]``."""

from floodingx_ext.robustness._attack import run_attacks
from floodingx_ext.robustness._attacks import ATTACKS, AttackSettings, ResourcePaths
from floodingx_ext.robustness._table import (
    CSV,
    GAINS,
    LATEX,
    MARKDOWN,
    PAPER_DATASETS,
    PAPER_METHODS,
    PRESETS,
    TWO_RUNS,
    DataPlan,
    Grid,
)
from floodingx_ext.robustness._targets import Targets, make_targets, validation_rows_of_run
