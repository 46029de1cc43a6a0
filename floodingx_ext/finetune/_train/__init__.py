"""The commands ``train`` and ``find-level``: the methods, their loop, and a run's folder."""

from floodingx_ext.finetune._train.description import base_model_of, has_base_model, source_of
from floodingx_ext.finetune._train.editing import editor_for
from floodingx_ext.finetune._train.functions import FIND_LEVEL, TRAIN, find_level, train
from floodingx_ext.finetune._train.level import first_turn, level_in, readings_in, reversed_steps
from floodingx_ext.finetune._train.result import TrainResult
from floodingx_ext.finetune._train.runs import run_search, run_training
from floodingx_ext.finetune._train.settings import (
    EDIT_SHARE,
    PROBE_SETTINGS,
    READING_SETTINGS,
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
from floodingx_ext.finetune._train.stored_run import (
    FIRST_RUN,
    StoredRun,
    split_rules,
    stored_rule,
    takes_readings,
)
