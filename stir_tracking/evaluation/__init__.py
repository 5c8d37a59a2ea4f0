"""Metrics as functions on arrays, the runner and the report."""
