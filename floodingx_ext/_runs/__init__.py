"""What every long job needs: an output folder, progress, processes and a loaded model."""

from floodingx_ext._runs.calls import call_text
from floodingx_ext._runs.job import PlaceKeywords, RunKeywords, RunOptions, as_a_guest
from floodingx_ext._runs.models import (
    DEFAULT_LENGTH,
    UNLIMITED,
    Batch,
    load_tokenizer,
    make_ready,
    model_inputs,
    token_limit,
    tokenized,
)
from floodingx_ext._runs.output_folder import (
    RESULT,
    SETTINGS,
    FolderInUseError,
    OutputFolder,
    versions,
    without_nan,
)
from floodingx_ext._runs.processes import Processes, choose_device, joined_processes
from floodingx_ext._runs.progress import Progress
