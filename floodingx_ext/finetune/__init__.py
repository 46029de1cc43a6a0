"""Fine-tuning with Hugging Face transformers. Needs the extra ``[train]``."""

import importlib.util
from typing import TYPE_CHECKING, Any

from floodingx_ext._utils import install_advice
from floodingx_ext.finetune._classifier import PRECISIONS
from floodingx_ext.finetune._loop import train
from floodingx_ext.finetune._plot import draw_search
from floodingx_ext.finetune._run_folder import PLOT
from floodingx_ext.finetune._settings import (
    METHOD_DEFAULTS,
    RULES,
    SEARCH,
    TRAINING_METHODS,
    Settings,
    make_settings,
    settings_for_each,
)

if TYPE_CHECKING:
    from floodingx_ext.finetune._trainer import FloodingTrainer

__all__ = ["FloodingTrainer"]

if importlib.util.find_spec("transformers") is None:
    raise ModuleNotFoundError(
        f"floodingx_ext.finetune needs transformers. {install_advice('train')}",
        name="transformers",
    )


def __getattr__(name: str) -> Any:
    # Trainer takes seconds to import, which the command line can do without.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}._trainer"), name)
