"""Whether one model is harder to attack than another."""

from floodingx_ext.robustness._verdict.compare import compare
from floodingx_ext.robustness._verdict.judge import Comparison
from floodingx_ext.robustness._verdict.report import Verdict
