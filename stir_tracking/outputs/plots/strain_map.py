"""Maps local strain to colour, with one scale for the entire run."""

from collections.abc import Iterable
from typing import NamedTuple

import cv2
import numpy as np
from matplotlib import colormaps
from matplotlib.ticker import MaxNLocator

from stir_tracking.frames import Array
from stir_tracking.outputs.overlay import SUBPIXEL_BITS, WHITE, draw_text, get_drawing_scale, to_fixed_point
from stir_tracking.regions import IMAGE, SURFACE, RegionMeasurement
from stir_tracking.tracks import MEASURED

STRAIN_AXES = ("major", "minor")
COLOUR_MAP = colormaps["PuOr"]  # the major strain is usually positive, and purple contrasts with red tissue
OPACITY = 0.75
MIN_STRAIN_LIMIT = 0.02  # a finer scale would show only noise


class StrainMap(NamedTuple):
    axis: str
    space: str
    limit: float
    """The scale spans the strains from `-limit` to `limit`."""

    @property
    def label(self) -> str:
        return f"{self.axis.capitalize()} strain of the {self.space} (%)"

    def compute_colours(self, strains: Array) -> Array:
        """Return uint8 RGB."""
        return COLOUR_MAP(0.5 + strains / (2 * self.limit), bytes=True)[..., :3]

    def draw_regions(self, canvas: Array, regions: Iterable[RegionMeasurement]) -> None:
        """Blend the measured triangles over a greyscale copy of the tissue, so that their hues match the scale."""
        layer = np.zeros((*canvas.shape[:2], 4), np.uint8)
        for region in regions:
            if region.space != self.space:
                continue
            strains = _get_measured_strains(region, self.axis)
            corners = region.pixels[region.triangles]
            is_valid = np.isfinite(strains) & np.isfinite(corners).all((1, 2))
            colours = self.compute_colours(strains[is_valid]).tolist()
            for triangle, colour in zip(to_fixed_point(corners[is_valid]), colours, strict=True):
                cv2.fillConvexPoly(layer, triangle, (*colour, 255), cv2.LINE_8, SUBPIXEL_BITS)
        grey = cv2.cvtColor(cv2.cvtColor(canvas, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
        blended = cv2.addWeighted(cv2.cvtColor(layer, cv2.COLOR_RGBA2RGB), OPACITY, grey, 1 - OPACITY, 20)
        cv2.copyTo(blended, cv2.extractChannel(layer, 3), canvas)

    def draw_colour_bar(self, canvas: Array) -> None:
        """Draw in the top left corner, which a video player's controls do not cover."""
        unit = round(10 * get_drawing_scale(canvas))
        left, right = 2 * unit, 42 * unit
        top = 4 * unit
        colours = self.compute_colours(np.linspace(-self.limit, self.limit, right - left))
        for column, colour in enumerate(colours.tolist(), left):
            cv2.line(canvas, (column, top), (column, top + 2 * unit), colour)
        draw_text(canvas, self.label, (left, top - unit), WHITE)
        percentage = f"{100 * self.limit:g}"
        ticks = {f"-{percentage}": left, "0": 21 * unit, f"+{percentage}": right - 2 * unit * (len(percentage) + 1)}
        for text, column in ticks.items():
            draw_text(canvas, text, (column, top + 5 * unit), WHITE)


def fit_strain_map(regions: Iterable[RegionMeasurement], axis: str) -> StrainMap | None:
    """Return a scale that covers all but outliers, or None without strains. Surface strain has priority."""
    peaks_by_space: dict[str, list[float]] = {SURFACE: [], IMAGE: []}
    for region in regions:
        strains = _get_measured_strains(region, axis)
        if len(strains := strains[np.isfinite(strains)]):
            peaks_by_space[region.space].append(float(np.percentile(abs(strains), 95)))
    for space, peaks in peaks_by_space.items():
        if peaks:
            ticks = MaxNLocator(5, steps=[1, 2, 5]).tick_values(0, max(np.percentile(peaks, 98), MIN_STRAIN_LIMIT))
            return StrainMap(axis, space, round(float(ticks[-1]), 6))
    return None


def _get_measured_strains(region: RegionMeasurement, axis: str) -> Array:
    """Return each triangle's strain, or NaN if the region or one of the triangle's vertices is not measured."""
    is_measured = region.measured[region.triangles].all(1) & (region.state == MEASURED)
    return np.where(is_measured, region.local_strains[:, STRAIN_AXES.index(axis)], np.nan)
