"""Forecasters of a point's trajectory, and world models, for the SurgWMBench task."""
