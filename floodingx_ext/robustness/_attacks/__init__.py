"""The attacks, and ``attack``, which runs them on one model."""
