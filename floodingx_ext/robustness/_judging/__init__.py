"""Turns the records of attacks into figures, comparisons and gates."""
