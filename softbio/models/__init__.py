"""Network architectures, and the model directory format."""
