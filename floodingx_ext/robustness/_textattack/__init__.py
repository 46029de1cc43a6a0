"""The attacks. Importing this imports TextAttack, which takes seconds."""

from floodingx_ext.robustness._textattack.resources import Resources
from floodingx_ext.robustness._textattack.search import AttackRun
