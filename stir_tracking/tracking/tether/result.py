"""The output of a frame for the host. It is transferred as a flat list of arrays, which a GPU sends in one copy."""

from dataclasses import dataclass

import numpy as np

from stir_tracking.frames import Array
from stir_tracking.tracking.tether.arrays import DeviceArray, StructOfArrays, to_numpy
from stir_tracking.tracking.tether.disparity import DepthState
from stir_tracking.tracking.tether.motion_field import MotionField
from stir_tracking.tracking.tether.points import PointState
from stir_tracking.tracking.tether.supports import SUPPORT_COUNT, SupportState


@dataclass
class PointReports(StructOfArrays):
    position: Array
    variance: Array
    is_measured: Array
    disparity: Array
    log_disparity_variance: Array
    is_measured_3d: Array
    row_error: Array

    @staticmethod
    def pack_arrays(points: PointState, depths: DepthState) -> list[DeviceArray]:
        depth_arrays = [depths.disparity, depths.variance, depths.is_measured, depths.row_error]
        return [points.reported, points.variance, points.is_measured, *depth_arrays]

    @staticmethod
    def from_arrays(arrays: list[DeviceArray]) -> "PointReports":
        reports = PointReports(*(np.array(to_numpy(array), float) for array in arrays))
        reports.is_measured = reports.is_measured > 0
        reports.is_measured_3d = reports.is_measured_3d > 0
        return reports

    def concatenate(self, other: "PointReports") -> "PointReports":
        return PointReports(**{name: np.concatenate([rows, getattr(other, name)]) for name, rows in vars(self).items()})


class EngineResult:
    """Unpacks the output of `pack_arrays`. The first five attributes have one row per support."""

    def __init__(self, arrays: list[Array], point_count: int, width: int) -> None:
        self.left_positions, is_visible, is_continuous, self.right_positions, self.row_errors = arrays[:5]
        self.is_visible = is_visible > 0
        self.is_continuous = is_continuous > 0
        positions, displacements, weights, is_scene_cut = arrays[5:9]
        self.field = MotionField(positions.copy(), displacements, weights, width)
        self.is_scene_cut = bool(is_scene_cut)
        self.reports = PointReports.from_arrays(arrays[9:])[:point_count]

    @staticmethod
    def pack_arrays(
        supports: SupportState, points: PointState, depths: DepthState, field: MotionField, is_scene_cut: DeviceArray
    ) -> list[DeviceArray]:
        return [
            supports.position,
            supports.is_visible,
            supports.is_continuous,
            depths.right_position[:SUPPORT_COUNT],
            depths.row_error[:SUPPORT_COUNT],
            *field[:3],
            is_scene_cut,
            *PointReports.pack_arrays(points, depths[SUPPORT_COUNT:]),
        ]
