"""What every long job needs: an output folder, progress, processes and a loaded model."""

from floodingx_ext._runs.calls import beside, call_text
from floodingx_ext._runs.job import PlaceKeywords, RunKeywords, RunOptions, as_a_guest
from floodingx_ext._runs.models import (
    DEFAULT_LENGTH,
    UNLIMITED,
    Batch,
    load_tokenizer,
    load_weights,
    make_ready,
    model_inputs,
    token_limit,
    tokenized,
)
from floodingx_ext._runs.output_folder import (
    RESULT,
    SETTINGS,
    FolderInUseError,
    NeedsOverwriteError,
    OutputFolder,
    versions,
    without_nan,
)
from floodingx_ext._runs.processes import Processes, choose_device, joined_processes
from floodingx_ext._runs.progress import Progress
