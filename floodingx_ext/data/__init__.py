"""Reads labelled texts. Only the names in ``__all__`` are public."""

from floodingx_ext.data._examples import Examples, check_several_classes, label_key
from floodingx_ext.data._memory import IN_MEMORY
from floodingx_ext.data._named import DATASETS
from floodingx_ext.data._names import key as column_key
from floodingx_ext.data._reading import read_examples
from floodingx_ext.data._repeats import KEY_BYTES, one_row_per_text, text_key
from floodingx_ext.data._splits import (
    DATA_SECTIONS,
    DataKeywords,
    DataSource,
    SampleKeywords,
    SplitKeywords,
    Splits,
    evaluation_rows,
    load_splits,
)
from floodingx_ext.data._table import ReadKeywords, ReadOptions, shown

__all__ = ["Examples", "ReadOptions", "read_examples"]
