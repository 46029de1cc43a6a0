"""The attacks that search. Importing this imports TextAttack, which takes seconds."""

import nltk

from floodingx_ext.robustness._attacks.textattack import encoders
from floodingx_ext.robustness._attacks.textattack.library import textattack, tuned
from floodingx_ext.robustness._attacks.textattack.search import Search
