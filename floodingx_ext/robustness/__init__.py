"""Attacks on text classifiers, and verdicts on them. Needs the extra ``[attack]``."""

from floodingx_ext.robustness._attack import AttackResult, attack
from floodingx_ext.robustness._attacks import AttackSettings, ResourcePaths
from floodingx_ext.robustness._options import (
    ATTACK_CHOICES,
    DEFAULT_ATTACKS,
    DEFAULT_EXAMPLES,
    LIMITS,
    RESOURCES,
    require_textattack,
)
from floodingx_ext.robustness._table import CSV, GAINS, LATEX, MARKDOWN, PRESETS, make_table
from floodingx_ext.robustness._verdict import Comparison, Verdict, compare

__all__ = ["AttackResult", "Comparison", "Verdict", "attack", "compare"]
