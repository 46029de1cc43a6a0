"""Does gradient accordance capture overfitting? Run ``python -m benchmarks.overfitting``."""
