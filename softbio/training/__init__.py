"""Recipes, augmentation, losses and the training loop."""
