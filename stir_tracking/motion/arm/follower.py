"""Moves a tool's tip to scan targets in small, bounded steps, on a path that stays clear of the tissue."""

import numpy as np
from scipy.spatial.transform import Rotation

from stir_tracking.errors import StirError
from stir_tracking.frames import Array
from stir_tracking.geometry.poses import MotionLimits, Pose, clamp_norm
from stir_tracking.motion.scanning.height_map import HeightMap
from stir_tracking.motion.settings import FollowerSettings

MAX_MISALIGNMENT = np.radians(10)  # beyond it, part of each step is reserved for rotation


class Follower:
    """Starts at the arm's setpoint, and aligns the tool's z axis with the target's -z axis by the smallest rotation.

    `command` is the wrist's pose, like the setpoint. All poses are in one frame.
    """

    def __init__(self, setpoint: Pose, settings: FollowerSettings) -> None:
        settings.check_required()
        self.command = setpoint
        self._settings = settings
        self._initial_tip = setpoint.translate_along_z(settings.tool_length)
        self._limits = MotionLimits(settings.max_speed, settings.max_step, settings.max_turn)

    def compute_command(self, target: Pose, elapsed: float, height_map: HeightMap | None = None) -> Pose:
        """Advance `command` towards `target` by `elapsed` seconds, and return it.

        Without a `height_map`, the tissue is assumed to be nowhere higher than beneath the tip or the target.
        """
        tool_length = self._settings.tool_length
        self._check_workspace("the target", target.position)
        tool_axis = self._initial_tip.rotation.as_matrix()[:, 2]
        normal = target.rotation.as_matrix()[:, 2]
        if tool_axis @ normal >= 0:
            raise StirError("the tool points away from the tissue: rotate it towards the surface, and check the frames")
        alignment = Rotation.from_quat([*np.cross(normal, tool_axis), 1 - tool_axis @ normal])
        tip = self.command.translate_along_z(tool_length)
        rotation_error = (alignment * self._initial_tip.rotation * tip.rotation.inv()).as_rotvec()
        max_distance, max_angle = self._limits.compute_step_limits(elapsed)

        # A rotation about the tip moves the wrist, so rotation and translation have one step limit between them.
        is_misaligned = np.linalg.norm(rotation_error) > MAX_MISALIGNMENT
        reserved_distance = min(max_distance / 2, max_angle * tool_length) if is_misaligned else 0.0
        up = height_map.up if height_map else normal
        crossing_height = height_map.compute_crossing_height(tip.position, target.position) if height_map else 0.0
        offset = target.position - tip.position
        translation = _compute_translation(offset, up, crossing_height, max_distance - reserved_distance)
        if tool_length:
            max_angle = min(max_angle, max(max_distance - float(np.linalg.norm(translation)), 0) / tool_length)
        self._check_workspace("the path to the target", tip.position + translation)
        rotation = Rotation.from_rotvec(clamp_norm(rotation_error, max_angle))
        self.command = Pose(tip.position + translation, rotation * tip.rotation).translate_along_z(-tool_length)
        return self.command

    def _check_workspace(self, subject: str, position: Array) -> None:
        distance = np.linalg.norm(position - self._initial_tip.position)
        if distance > self._settings.workspace:
            raise StirError(
                f"{subject} is {distance:.3f} m from the start, outside the `workspace` of "
                f"{self._settings.workspace:g} m: move the arm closer"
            )


def _compute_translation(offset: Array, up: Array, crossing_height: float, max_distance: float) -> Array:
    """Return a step towards `offset`: first up to `crossing_height` above it, then laterally, and then down."""
    height = float(offset @ up)
    lateral_offset = offset - height * up
    ascent = max(height + crossing_height, 0)
    if ascent >= max_distance:
        return max_distance * up
    lateral_distance = np.linalg.norm(lateral_offset)
    max_lateral_distance = (max_distance**2 - ascent**2) ** 0.5
    if lateral_distance > max_lateral_distance:
        return ascent * up + lateral_offset * (max_lateral_distance / lateral_distance)
    max_descent = max(max_distance**2 - lateral_distance**2, 0) ** 0.5
    return lateral_offset + max(height, -max_descent) * up
