"""Grad-CAM, overlays and heatmap metrics."""
