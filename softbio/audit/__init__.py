"""Evaluate models on labelled images, and explain their errors with heatmaps."""
