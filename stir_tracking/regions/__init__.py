"""Outlines that deform with tracked points, and their measurements: area, perimeter, strain and distances."""

from stir_tracking.regions.measurement import IMAGE, SURFACE, Distance, Pair, RegionMeasurement, check_names
from stir_tracking.regions.region import Region

__all__ = ["IMAGE", "SURFACE", "Distance", "Pair", "Region", "RegionMeasurement", "check_names"]
