"""Figures, an overlay and 3D files from a run's tables, without tracking again."""

from stir_tracking.outputs.plots.plotting import plot_run

__all__ = ["plot_run"]
