"""Fine-tuning with Hugging Face transformers. Needs the extra ``[train]``."""

import importlib.util
from typing import TYPE_CHECKING, Any

from floodingx_ext._utils import install_advice

if TYPE_CHECKING:
    from floodingx_ext.finetune._monitoring import AccordanceCallback
    from floodingx_ext.finetune._train import TrainResult, find_level, train
    from floodingx_ext.finetune._trainer import FloodingTrainer

__all__ = ["AccordanceCallback", "FloodingTrainer", "TrainResult", "find_level", "train"]

if importlib.util.find_spec("transformers") is None:
    raise ModuleNotFoundError(
        f"floodingx_ext.finetune needs transformers. {install_advice('train')}", name="transformers"
    )


def __getattr__(name: str) -> Any:
    # Trainer takes seconds to import, and its users need nothing of the commands.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    modules = {"AccordanceCallback": "_monitoring", "FloodingTrainer": "_trainer"}
    return getattr(importlib.import_module(f"{__name__}.{modules.get(name, '_train')}"), name)
