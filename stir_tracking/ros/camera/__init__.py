"""Subscribers and publishers for stereo camera topics."""
