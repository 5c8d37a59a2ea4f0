"""Trains the bundled weights, and fine-tunes them on a user's data."""
