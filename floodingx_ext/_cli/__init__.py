"""The command line: flags in, one call, text out."""

from floodingx_ext._cli.entry import main
