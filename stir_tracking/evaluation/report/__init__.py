"""The human-readable output of an evaluation: an HTML page, and CSV tables."""
