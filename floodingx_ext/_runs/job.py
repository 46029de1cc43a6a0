"""The options of every long job, and the caller's global state around it."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TypedDict

import torch

from floodingx_ext._model import random_state_kept
from floodingx_ext._options import FOLDER, NAME, SWITCH, option, whole


@dataclasses.dataclass(frozen=True)
class RunOptions:
    output: Path | None = option(
        FOLDER,
        help="The folder for the results (default: one in runs/, named after the data or model).",
    )
    overwrite: bool = option(
        SWITCH,
        False,
        help="Replace a run or an attack in --output, instead of resuming it. compare replaces "
        "only those that differ from what it is asked for.",
    )
    device: str | None = option(
        NAME,
        help="The device to run on, such as cpu or cuda:1 (default: the GPU, if there is one).",
    )
    checkpoint_every: int | None = option(
        whole(1), help="Save a checkpoint every N steps (default: about once a minute)."
    )


class PlaceKeywords(TypedDict, total=False):
    output: str | os.PathLike[str] | None
    device: str | torch.device | None


class RunKeywords(PlaceKeywords, total=False):
    overwrite: bool | None


@contextlib.contextmanager
def as_a_guest(device: torch.device) -> Iterator[None]:
    """Set the global state as a job needs it, and then put it back as the caller had it."""
    from transformers.utils import logging

    with contextlib.ExitStack() as stack:
        if torch.get_default_device().type != "cpu":  # a job moves its tensors itself
            stack.enter_context(torch.device("cpu"))
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        stack.enter_context(random_state_kept([torch.empty(0, device=device)]))
        stack.callback(logging.set_verbosity, logging.get_verbosity())
        if logging.is_progress_bar_enabled():
            stack.callback(logging.enable_progress_bar)
        logging.set_verbosity_error()  # a new head is expected, not worth a report
        logging.disable_progress_bar()
        yield
