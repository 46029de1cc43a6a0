"""The command line. Each command is a module with ``add_arguments`` and ``run``."""

from floodingx_ext._cli.commands import main
