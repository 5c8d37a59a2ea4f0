"""The tissue's motion over one frame at any position, interpolated from the support points alone."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from stir_tracking.frames import Array
from stir_tracking.tracking.tether.arrays import DeviceArray, compute_norms, get_namespace

KERNEL_RADIUS = 0.25  # of the width
OUTLIER_RESIDUAL = 0.0016  # of the width, per frame
SLOPE_RIDGE = 0.0003
REWEIGHTING_ITERATIONS = 2


class MotionField(NamedTuple):
    """The supports' positions (S, 2) before the frame, their displacements (S, 2), and their weights (S,)."""

    positions: DeviceArray
    displacements: DeviceArray
    weights: DeviceArray
    width: int

    def downweight_outliers(self) -> "MotionField":
        """Return the field with lower weights for supports that a fit to their neighbours does not predict."""
        field = self
        kernel = self.compute_kernel(self.positions)
        kernel = kernel * (kernel < 1)  # leaves each support out of its own fit
        for _ in range(REWEIGHTING_ITERATIONS):
            fitted = field.fit_affine(self.displacements, self.positions, kernel)
            residuals = compute_norms(self.displacements - fitted) / (OUTLIER_RESIDUAL * self.width)
            field = self._replace(weights=self.weights / (1 + residuals**2) ** 2)
        return field

    def compute_motion(self, positions: DeviceArray) -> DeviceArray:
        """Return the displacements (N, 2) at `positions` (N, 2)."""
        return self.fit_affine(self.displacements, positions, self.compute_kernel(positions))

    def compute_kernel(self, positions: DeviceArray) -> DeviceArray:
        """Return the distance weights (N, S) of the supports at `positions`: 1 at distance zero."""
        x, y = (positions[:, axis, None] - self.positions[:, axis] for axis in (0, 1))
        return 1 / ((x * x + y * y) * (KERNEL_RADIUS * self.width) ** -2 + 1) ** 2

    def fit_affine(self, values: DeviceArray, positions: DeviceArray, kernel: DeviceArray) -> DeviceArray:
        """Interpolate `values` (S, K) to (N, K) by a weighted affine fit around each position. Zero without weights."""
        xp = get_namespace(values)
        scale = KERNEL_RADIUS * self.width
        basis = self.positions / scale
        x, y = basis[:, :1], basis[:, 1:]
        terms = xp.concatenate([xp.ones_like(x), basis, basis * basis, x * y, values, x * values, y * values], 1)
        # One row per product, which keeps a CPU's BLAS from waking its threads.
        sums = (kernel[:, None] @ (terms * self.weights[:, None]))[:, 0]
        means = (sums / (sums[:, :1] + 1e-30)).T

        _, x, y, xx, yy, xy = means[:6]
        xx = xx - x * x + SLOPE_RIDGE
        yy = yy - y * y + SLOPE_RIDGE
        xy = xy - x * y
        determinant = xx * yy - xy * xy
        offset_x = positions[:, 0] / scale - x
        offset_y = positions[:, 1] / scale - y
        gain_x = (yy * offset_x - xy * offset_y) / determinant
        gain_y = (xx * offset_y - xy * offset_x) / determinant
        mean, moment_x, moment_y = means[6:].reshape(3, values.shape[1], len(positions))
        return (mean + gain_x * (moment_x - x * mean) + gain_y * (moment_y - y * mean)).T

    def fit_similarity(self) -> Array:
        """Return the translation, rotation and scale of the whole view as a 3x3 matrix. The field is on the host."""
        weights = self.weights / (self.weights.sum() + 1e-30)
        positions = self.positions @ [1, 1j]
        displacements = self.displacements @ [1, 1j]
        centre = weights @ positions
        shift = weights @ displacements
        variance = weights @ abs(positions - centre) ** 2 + SLOPE_RIDGE * self.width**2
        slope = weights @ ((positions - centre).conj() * (displacements - shift)) / variance
        shift -= slope * centre
        return np.array(
            [[1 + slope.real, -slope.imag, shift.real], [slope.imag, 1 + slope.real, shift.imag], [0, 0, 1]]
        )


class SampledField:
    """The weights of a `MotionField`'s supports at `positions` (N, 2)."""

    def __init__(self, field: MotionField, positions: DeviceArray) -> None:
        self._field = field
        self._positions = positions
        self._kernel = field.compute_kernel(positions)

    @property
    def sparsity(self) -> DeviceArray:
        """(N,): near 0 among matched supports, and 1 without any."""
        return get_namespace(self._positions).exp(-(self._kernel * (self._field.weights > 0)).sum(1))

    def interpolate_scalar(self, values: DeviceArray, valid_mask: DeviceArray) -> DeviceArray:
        """Interpolate another quantity (S,) of the supports to (N,). Zero if no support is valid."""
        field = self._field._replace(weights=self._field.weights * valid_mask)
        return field.fit_affine(values[:, None], self._positions, self._kernel)[:, 0]


def propagate_positions(positions: Array, fields: Iterable[MotionField]) -> Array:
    """Move `positions` (N, 2) through successive frames' `fields`."""
    for field in fields:
        positions = positions + field.compute_motion(positions)
    return positions
