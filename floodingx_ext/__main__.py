"""The command line: ``floodingx``, or ``python -m floodingx_ext``."""

import sys

from floodingx_ext._cli import main as main

if __name__ == "__main__":
    sys.exit(main())
