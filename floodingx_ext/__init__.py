"""Fast, exact gradient accordance and Flooding-X for PyTorch."""

from floodingx_ext._accordance import accordance, cosine_matrix, gram
from floodingx_ext._class_gradients import class_gradients
from floodingx_ext._flooding import flood
from floodingx_ext._level_search import LevelSearch
from floodingx_ext._one_run import Flooding
from floodingx_ext._probe import probe_accordance
from floodingx_ext._tracker import AccordanceTracker

__version__ = "0.1.0"

__all__ = [
    "AccordanceTracker",
    "Flooding",
    "LevelSearch",
    "accordance",
    "class_gradients",
    "cosine_matrix",
    "flood",
    "gram",
    "probe_accordance",
]
