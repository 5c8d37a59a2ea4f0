"""What all figures have in common: fonts, colours, line styles, the legend and the file formats."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.patheffects import Normal

from stir_tracking.frames import Array
from stir_tracking.outputs.overlay import select_font
from stir_tracking.outputs.plots.quantities import MEASURED_CODE, Quantity, Series

# Okabe and Ito's palette for colour vision deficiencies, with a darker yellow.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999933")
MAX_NAMED_SERIES = len(PALETTE)
MAX_DRAWN_SERIES = 50
DOTTED = (0, (1, 1.2))
FILE_FORMATS = ("png", "pdf")
DPI = 300
SMALL_FONT_SIZE = 8
type LegendEntry = tuple[Any, str]  # a Matplotlib handle and its label


def use_plot_style() -> AbstractContextManager[None]:
    """Override the user's matplotlibrc, which could change the figures or pass names to TeX."""
    settings = {
        "font.size": 9,
        "xtick.labelsize": SMALL_FONT_SIZE,
        "ytick.labelsize": SMALL_FONT_SIZE,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.formatter.useoffset": False,
        "axes.formatter.limits": (-5, 8),
        "lines.linewidth": 1.1,
        "pdf.fonttype": 42,  # journals reject Type 3 fonts
        "agg.path.chunksize": 10_000,
    }
    return matplotlib.style.context(settings, after_reset=True)


def add_legend(
    figure: Figure, entries: Sequence[LegendEntry], top_left: tuple[float, float], column_count: int = 1
) -> None:
    """Add a legend at `top_left`, in figure coordinates, with labels as plain text in any script."""
    handles = [handle for handle, _ in entries]
    layout: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": top_left, "borderaxespad": 0, "ncol": column_count}
    # The labels are set afterwards, because Matplotlib drops those that start with an underscore.
    legend = figure.legend(handles, ["name"] * len(entries), frameon=False, fontsize=SMALL_FONT_SIZE, **layout)
    for artist, (_, name) in zip(legend.get_texts(), entries, strict=True):
        label, font_path = select_font(name)
        artist.set(text=label, fontproperties=FontProperties(fname=font_path, size=SMALL_FONT_SIZE), parse_math=False)
        if font_path.suffix != ".ttf":  # draw as paths, because Matplotlib cannot embed every other format in a PDF
            artist.set_path_effects([Normal()])


def save_figure(figure: Figure, directory: Path, name: str) -> None:
    """Write one file for each of `FILE_FORMATS`."""
    for suffix in FILE_FORMATS:
        figure.savefig(directory / f"{name}.{suffix}", dpi=DPI, bbox_inches="tight", pad_inches=0.05)


def subsample_series(quantity: Quantity) -> tuple[list[Series], str]:
    """Return up to `MAX_DRAWN_SERIES` evenly spaced series, and a legend label that states their count."""
    series_count = len(quantity.series)
    indices = np.linspace(0, series_count - 1, min(series_count, MAX_DRAWN_SERIES)).round().astype(int)
    label = f"{'each' if len(indices) == series_count else len(indices)} of {series_count:,} {quantity.category}"
    return [quantity.series[index] for index in indices], label


def compute_line_masks(series: Series) -> tuple[Array, Array, Array]:
    """Return the masks of the solid line, of the dotted line that joins it, and of isolated measured samples."""
    is_measured = series.states == MEASURED_CODE
    has_value = np.isfinite(series.values[:, 0])
    is_predicted = has_value & ~is_measured
    is_dotted = has_value & (is_predicted | _has_neighbour(is_predicted))
    return is_measured, is_dotted, is_measured & ~_has_neighbour(is_measured)


def _has_neighbour(mask: Array) -> Array:
    padded = np.pad(mask, 1)
    return padded[:-2] | padded[2:]
