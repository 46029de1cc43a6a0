"""The training methods. Each is a :class:`Method`, and all run on one loop."""

from floodingx_ext.finetune._train.methods.ascent import PGD, FreeLB
from floodingx_ext.finetune._train.methods.consistency import Consistency
from floodingx_ext.finetune._train.methods.flooding import (
    FirstRun,
    FixedFlooding,
    FloodingX,
    Search,
    SecondRun,
)
from floodingx_ext.finetune._train.methods.infobert import InfoBERT
from floodingx_ext.finetune._train.methods.plain import LabelSmoothing, Method
from floodingx_ext.finetune._train.methods.tavat import TAVAT
from floodingx_ext.finetune._train.settings import SEARCH, TWO_RUNS

METHODS: dict[str, type[Method]] = {
    "plain": Method,
    "flooding": FixedFlooding,
    "flooding-x": FloodingX,
    TWO_RUNS: SecondRun,
    "label-smoothing": LabelSmoothing,
    "consistency": Consistency,
    "pgd": PGD,
    "freelb": FreeLB,
    "tavat": TAVAT,
    "infobert": InfoBERT,
    SEARCH: Search,
}
