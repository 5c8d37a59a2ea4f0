"""Adapters that run published trackers from their authors' own code and weights."""
