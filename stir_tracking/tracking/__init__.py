"""`Tracker`, its stereo validation, and tether, its default method."""
