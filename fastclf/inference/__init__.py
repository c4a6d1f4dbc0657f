"""Intervals for one model, and paired tests between two."""
