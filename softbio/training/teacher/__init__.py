"""The teacher, which supplies soft pseudo-labels where a dataset has no labels."""
