"""mypy reads this file, and fails on an ignore that it does not need. It is never run."""

from floodingx_ext.finetune import train
from floodingx_ext.robustness import attack, compare


def calls() -> None:
    train("rows.csv", epochs=3, model=train("rows.csv"))
    train("rows.csv", epoch=3)  # type: ignore[call-arg]
    attack("model", max_changed="most")  # type: ignore[arg-type]
    compare("rows.csv", seed=1)  # type: ignore[call-arg]
