"""Gives every kind of classifier one form, as a scorer from rows to logits."""
