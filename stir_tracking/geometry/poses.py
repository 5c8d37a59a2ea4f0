"""Rigid poses, rate-limited steps between them, and the dVRK's camera frame."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

from stir_tracking.errors import StirError
from stir_tracking.frames import Array

MAX_STEP_DURATION = 0.02  # seconds; elapsed time is clamped to this, so that a pause does not permit a larger step


class Pose(NamedTuple):
    """A rigid transform. `position` is (3,), in metres."""

    position: Array
    rotation: Rotation

    @staticmethod
    def from_quaternion(position: ArrayLike, quaternion: ArrayLike) -> "Pose":
        """Return the pose for a position and an (x, y, z, w) quaternion. Raises `StirError` if either is invalid."""
        if not (np.isfinite(position).all() and abs(np.linalg.norm(quaternion) - 1) < 0.01):
            raise StirError("a pose must have a finite position and a quaternion of length 1")
        return Pose(np.array(position, float), Rotation.from_quat(quaternion))

    def compose(self, local: "Pose") -> "Pose":
        """Return `local`, a pose in this pose's frame, expressed in the parent frame."""
        return Pose(self.position + self.rotation.apply(local.position), self.rotation * local.rotation)

    def inverse(self) -> "Pose":
        inverse_rotation = self.rotation.inv()
        return Pose(-inverse_rotation.apply(self.position), inverse_rotation)

    def translate_along_z(self, distance: float) -> "Pose":
        """Return this pose translated by `distance` metres along its z axis, as from a wrist to its tool's tip."""
        return Pose(self.position + distance * self.rotation.as_matrix()[:, 2], self.rotation)


IDENTITY_POSE = Pose(np.zeros(3), Rotation.identity())
OPTICAL_IN_DVRK = Pose(np.zeros(3), Rotation.from_quat([0.0, 0.0, 1.0, 0.0]))
"""The optical frame (x right, y down) in the dVRK's camera frame (x left, y up). It is its own inverse."""


class MotionLimits(NamedTuple):
    max_speed: float
    """Metres per second."""
    max_step: float
    """Metres."""
    max_angular_speed: float
    """Radians per second."""

    def compute_step_limits(self, elapsed: float) -> tuple[float, float]:
        """Return the maximum distance (metres) and angle (radians) of a step after `elapsed` seconds."""
        elapsed = min(max(elapsed, 0), MAX_STEP_DURATION)
        return min(self.max_step, self.max_speed * elapsed), self.max_angular_speed * elapsed

    def step_toward(self, start: Pose, goal: Pose, elapsed: float) -> Pose:
        """Return the pose one rate-limited step from `start` toward `goal`."""
        distance, angle = self.compute_step_limits(elapsed)
        translation = clamp_norm(goal.position - start.position, distance)
        rotation_vector = clamp_norm((goal.rotation * start.rotation.inv()).as_rotvec(), angle)
        return Pose(start.position + translation, Rotation.from_rotvec(rotation_vector) * start.rotation)


def clamp_norm(vector: Array, limit: float) -> Array:
    """Return `vector`, scaled down if its norm exceeds `limit`."""
    length = np.linalg.norm(vector)
    return vector if length < limit else vector * (limit / (length + 1e-12))
