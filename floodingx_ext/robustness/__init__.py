"""The ``attack`` and ``table`` commands. They need the extra ``[attack]``."""
