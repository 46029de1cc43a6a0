"""Attacks on text classifiers, and verdicts on them. Needs the extra ``[train]``."""

from floodingx_ext.robustness._attacks.command import ATTACK, AttackResult, attack
from floodingx_ext.robustness._judging.comparison import Comparison
from floodingx_ext.robustness._table import TABLE, make_table
from floodingx_ext.robustness._verdict import COMPARE, Verdict, compare

__all__ = ["AttackResult", "Comparison", "Verdict", "attack", "compare"]
