"""Components of the `tracker` node."""
