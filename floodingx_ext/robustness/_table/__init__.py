"""A grid of trained and attacked models, and the tables made from it."""

from floodingx_ext.robustness._table.files import CSV, GAINS, LATEX, MARKDOWN
from floodingx_ext.robustness._table.flaws import never_flooded, unequal_settings
from floodingx_ext.robustness._table.folder import (
    METHOD_TITLES,
    attack_warnings,
    claim,
    read_attacks,
    writing_to,
)
from floodingx_ext.robustness._table.grid import Entry, Grid
from floodingx_ext.robustness._table.plan import DataPlan, make_table, one_process
from floodingx_ext.robustness._table.presets import PRESETS, Preset
