"""Whether one model is harder to attack than another."""

from floodingx_ext.robustness._verdict.compare import COMPARE, compare
from floodingx_ext.robustness._verdict.report import Verdict
