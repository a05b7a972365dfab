"""Person and face detection, and tracking."""
