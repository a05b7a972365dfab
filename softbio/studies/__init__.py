"""Experiments that test the papers' claims and write their results as JSON."""
