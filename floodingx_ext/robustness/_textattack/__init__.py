"""The attacks that search. Importing this imports TextAttack, which takes seconds."""

import nltk

from floodingx_ext.robustness._textattack import encoders
from floodingx_ext.robustness._textattack.library import textattack, tuned
from floodingx_ext.robustness._textattack.search import Search
