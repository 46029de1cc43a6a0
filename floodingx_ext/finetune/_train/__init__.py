"""The commands ``train`` and ``find-level``: the methods, their loop, and a run's folder."""

from floodingx_ext.finetune._train.description import base_model_of, has_base_model, source_of
from floodingx_ext.finetune._train.editing import editor_for
from floodingx_ext.finetune._train.functions import FIND_LEVEL, TRAIN, find_level, train
from floodingx_ext.finetune._train.level import reversed_steps
from floodingx_ext.finetune._train.result import TrainResult
from floodingx_ext.finetune._train.run_folder import FIRST_RUN
from floodingx_ext.finetune._train.runs import SharedSearch, run_search, run_training
from floodingx_ext.finetune._train.settings import (
    EDIT_SHARE,
    PROBE_SETTINGS,
    SEARCH,
    SHARED_SETTINGS,
    TRAINING_METHODS,
    TWO_RUNS,
    EditKeywords,
    MethodKeywords,
    Settings,
    WordNetKeywords,
    WordNetPaths,
    settings_for,
)
from floodingx_ext.finetune._train.stored_run import StoredRun, split_rules, stored_rule
