"""The loop that runs a tracker over a recording, and its two entry points: `stir track` and `track_video`."""
