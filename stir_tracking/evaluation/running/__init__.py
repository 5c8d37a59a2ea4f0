"""Runs trackers and forecasters on clips, scores them, and caches the results."""
