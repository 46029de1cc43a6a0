"""The training methods. Each is a :class:`Method`, and all run on one loop."""

from floodingx_ext.finetune._methods.ascent import PGD, FreeLB
from floodingx_ext.finetune._methods.flooding import FixedFlooding, FloodingX, Search
from floodingx_ext.finetune._methods.infobert import InfoBERT
from floodingx_ext.finetune._methods.plain import Method
from floodingx_ext.finetune._methods.tavat import TAVAT
from floodingx_ext.finetune._settings import SEARCH

METHODS: dict[str, type[Method]] = {
    "plain": Method,
    "flooding": FixedFlooding,
    "flooding-x": FloodingX,
    "pgd": PGD,
    "freelb": FreeLB,
    "tavat": TAVAT,
    "infobert": InfoBERT,
    SEARCH: Search,
}
