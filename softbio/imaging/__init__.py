"""Image and video decoding, preprocessing and face alignment."""
