"""Labelled texts, from a file or one of the five named data sets."""
