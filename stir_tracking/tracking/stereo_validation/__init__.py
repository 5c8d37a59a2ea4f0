"""Checks that a stereo pair is consistent with its calibration, synchronized, and not frozen."""
