"""What every long job needs: an output folder, progress, processes and a loaded model."""

from floodingx_ext._runs.models import (
    DEFAULT_LENGTH,
    UNLIMITED,
    Batch,
    make_ready,
    model_inputs,
    quiet_transformers,
    token_limit,
)
from floodingx_ext._runs.output_folder import (
    RESULT,
    SETTINGS,
    FolderInUseError,
    OutputFolder,
    flag,
    flush_to_disk,
    versions,
    without_nan,
)
from floodingx_ext._runs.progress import Progress
from floodingx_ext._runs.team import Team, choose_device, cpu_as_default_device, join_team
