"""All of tether's state on the device, in arrays at fixed addresses, as a CUDA graph requires."""

import numpy as np

from stir_tracking.frames import Array, Size
from stir_tracking.tracking.tether.arrays import DeviceArray, to_device
from stir_tracking.tracking.tether.disparity import DepthState
from stir_tracking.tracking.tether.matcher import FeaturePyramid, Matcher, Templates
from stir_tracking.tracking.tether.motion_prior import SupportHistory
from stir_tracking.tracking.tether.point_update import QUERY, TEMPLATE_TYPES
from stir_tracking.tracking.tether.points import PointState
from stir_tracking.tracking.tether.supports import SUPPORT_COUNT, SupportState, compute_grid_positions


class StateBuffers:
    """`table` (the templates) and `depths` have a slot for each support, and then one for each point."""

    def __init__(self, matcher: Matcher, size: Size, capacity: int) -> None:
        self.capacity = capacity
        self._reference = matcher.reference
        self._width = max(size)
        self.table = matcher.create_template_table(SUPPORT_COUNT + capacity, len(TEMPLATE_TYPES))
        self.grid_positions = self.upload(compute_grid_positions(size))
        self._query_indices = self.upload(np.arange(SUPPORT_COUNT + capacity) * len(TEMPLATE_TYPES))
        self.supports, self.support_history, self.points, self.depths = self._create_empty_state()

    def upload(self, values: Array | float) -> DeviceArray:
        return to_device(self._reference, values)

    def get_templates(self, slots: slice, template_type: DeviceArray = QUERY) -> Templates:
        return Templates(self.table, self._query_indices[slots] + template_type)

    def clear(self) -> None:
        self.supports[:], self.support_history[:], self.points[:], self.depths[:] = self._create_empty_state()

    def clear_depths(self) -> None:
        self.depths[:] = self._create_empty_state()[-1]

    def compact_points(self, target_indices: Array, source_indices: Array) -> None:
        """Copy the points at `source_indices` to `target_indices`."""
        targets = self.upload(target_indices)
        sources = self.upload(source_indices)
        self.points[targets] = self.points[sources]
        for buffer in (self.table, self.depths):
            buffer[SUPPORT_COUNT + targets] = buffer[SUPPORT_COUNT + sources]

    def apply_registration(self, point_indices: Array, positions: Array, tolerances: Array) -> None:
        """Pass a keyframe's predicted `positions` of some points to `PointState.apply_registration`."""
        indices = self.upload(point_indices)
        points = self.points[indices]
        points.apply_registration(self.upload(positions), self.upload(tolerances))
        for name in ("position", "residual_velocity", "keyframe_distance", "has_lost_scene"):
            getattr(self.points, name)[indices] = getattr(points, name)

    def resample_query_templates(self, pyramid: FeaturePyramid, positions: Array, point_mask: Array) -> None:
        write_mask = point_mask[:, None] & (np.array(TEMPLATE_TYPES) == QUERY)
        table = self.table[SUPPORT_COUNT : SUPPORT_COUNT + len(positions)]
        pyramid.sample_templates(table, self.upload(positions), self.upload(write_mask))

    def _create_empty_state(self) -> tuple[SupportState, SupportHistory, PointState, DepthState]:
        zeros = self.upload(np.zeros((SUPPORT_COUNT + self.capacity, 3)))
        colours = zeros[SUPPORT_COUNT:]
        return (
            SupportState.create(self.grid_positions, self.grid_positions[:, 0] < 0, self._width),
            SupportHistory.create(self.grid_positions),
            PointState.from_queries(colours[:, :2], colours, colours[:, 0] > 0),
            DepthState.create(zeros[:, :2]),
        )
