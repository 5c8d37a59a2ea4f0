"""tether encodes each frame once, and matches templates only at the points. `engine.py` has the steps of a frame."""
