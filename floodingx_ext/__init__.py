"""Fast, exact gradient accordance and Flooding-X for PyTorch."""

from floodingx_ext._accordance import AccordanceTracker, accordance, combine, cosine_matrix, gram
from floodingx_ext._edits import edit_words
from floodingx_ext._flooding import Flooding, LevelResult, LevelSearch, Reading, flood
from floodingx_ext._monitor import AccordanceMonitor
from floodingx_ext._probe import ClassGradients, Probe, class_gradients, probe_accordance
from floodingx_ext._utils import __version__

__all__ = [
    "AccordanceMonitor",
    "AccordanceTracker",
    "ClassGradients",
    "Flooding",
    "LevelResult",
    "LevelSearch",
    "Probe",
    "Reading",
    "accordance",
    "class_gradients",
    "combine",
    "cosine_matrix",
    "edit_words",
    "flood",
    "gram",
    "probe_accordance",
]
