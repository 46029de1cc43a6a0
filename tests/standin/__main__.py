"""Runs a program on the stand-in: python -m tests.standin (script.py | -m module) [arguments]"""

import runpy
import sys
from pathlib import Path

is_module = sys.argv[1:2] == ["-m"]
sys.argv = sys.argv[1 + is_module :]
if not sys.argv:
    sys.exit(__doc__)
if is_module:
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
else:
    sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
    runpy.run_path(sys.argv[0], run_name="__main__")
