"""Prediction on a Ray cluster. It needs the ``ray`` extra."""
