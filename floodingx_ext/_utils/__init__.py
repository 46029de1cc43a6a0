"""What measuring and training both need."""

from floodingx_ext._utils.arguments import check_loss, check_model, checked_count, checked_level
from floodingx_ext._utils.compiler import uncompiled
from floodingx_ext._utils.devices import (
    float64_device,
    is_lost_in_replay,
    is_out_of_memory,
    read_numbers,
    to_device,
    to_host,
)
from floodingx_ext._utils.extras import install_advice
from floodingx_ext._utils.figures import Target, new_figure, saved_figure
from floodingx_ext._utils.memory import available_bytes, describe_bytes
from floodingx_ext._utils.names import chosen_names, matching
from floodingx_ext._utils.private_names import private, replaced, require
from floodingx_ext._utils.processes import (
    Group,
    ddp_without_collectives,
    mean_over_ranks,
    resolve_group,
    sum_for_model,
    sum_numbers,
    sum_over_ranks,
    wrappers_of,
)
from floodingx_ext._utils.sign_rule import is_below
from floodingx_ext._utils.state import __version__, check_state, header
from floodingx_ext._utils.warn import warn_caller
