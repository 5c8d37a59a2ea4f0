"""Cameras, calibration files, rectification, triangulation and poses."""
