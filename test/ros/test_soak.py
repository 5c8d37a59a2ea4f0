"""Tracker, predictor and scanner at 25 Hz, through every fault. One cycle, or as many as fit in STIR_SOAK_MINUTES."""

import os
import time
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pytest
from geometry_msgs.msg import PoseStamped
from scipy.spatial import KDTree
from std_msgs.msg import Header
from stir_msgs.msg import Surface, TrackedPoint, TrackedPoints
from stir_msgs.srv import RemovePoints, StartScan

from stir_tracking.motion.scanner import DEFAULT_STANDOFF
from stir_tracking.ros.camera.stereo_publisher import StereoPublisher
from stir_tracking.ros.messages.convert import from_nanoseconds, to_image_message, to_nanoseconds
from stir_tracking.sources.synthetic import PERIOD, SyntheticScene

pytestmark = pytest.mark.real_time
RATE = 25
NODES = ("tracker", "predictor", "scan_target")
MAX_FROZEN_FRAME_COUNT = (
    25  # the tracker allows half a second from when it first receives an image, and may drop frames
)


class FaultInjectingCamera:
    """Publishes the scene, and records per stamp (scene time, is live, has a right image)."""

    def __init__(self, node):
        self.scenes = [SyntheticScene(size, seed=5, instrument=False) for size in ((640, 512), (480, 384))]
        self._clips = [list(scene.frames(round(PERIOD * RATE))) for scene in self.scenes]
        self._publisher = StereoPublisher(node)
        self.history = {}
        self.fault = None
        self.scene_index = 0
        self._frame_index = 0
        self._duplicate_count = 0
        self._sent_at = 0
        node.create_timer(1 / RATE, self._publish_frame)

    def _publish_frame(self):
        # A late timer would send two frames with nearly one stamp, which no camera does.
        if self.fault == "stopped" or time.monotonic() - self._sent_at < 0.7 / RATE:
            return
        self._sent_at = time.monotonic()
        if self.fault == "frozen":
            self._duplicate_count += 1
        else:
            self._duplicate_count = 0
            self._frame_index += 1
        stamp = time.time_ns() - (100 * 10**9 if self.fault == "looped" else 0)
        clip = self._clips[self.scene_index]
        frame = clip[self._frame_index % len(clip)]
        self.history[stamp] = (frame.stamp, self._duplicate_count < MAX_FROZEN_FRAME_COUNT, self.fault != "left only")
        if len(self.history) > 100 * RATE:
            del self.history[next(iter(self.history))]
        if self.fault == "left only":
            self._publisher.left_publisher.publish(
                to_image_message(frame.left, Header(stamp=from_nanoseconds(stamp), frame_id="camera_optical"))
            )
        else:
            self._publisher.publish_frame(frame, self.scenes[self.scene_index].camera, from_nanoseconds(stamp))


class SoakScenario:
    def __init__(self, harness):
        self.harness = harness
        self.camera = FaultInjectingCamera(harness.node)
        self._surface_points = {}  # by (epoch, point id)
        self.counts = Counter()
        self.nodes = {name: harness.start_node(name) for name in NODES}
        self.predicted = harness.record_topic(TrackedPoints, "predicted")
        self.surfaces = harness.record_topic(Surface, "surface")
        self.targets = harness.record_topic(PoseStamped, "target")
        self.targets_by_time = defaultdict(list)
        harness.node.create_subscription(TrackedPoints, "tracks", self._check_tracks, 100)
        harness.node.create_subscription(PoseStamped, "target", self._record_target, 100)

    def _record_target(self, target):
        """Store `target` under the scene time of the last frame before it."""
        stamp = to_nanoseconds(target.header.stamp)
        position = target.pose.position
        scene_time = next(
            record[0] for frame_stamp, record in reversed(self.camera.history.items()) if frame_stamp <= stamp
        )
        self.targets_by_time[scene_time].append((position.x, position.y, position.z))

    def compute_standoffs(self):
        """Return the distance in position_errors from every target to the true surface."""
        scene = self.camera.scenes[0]
        surface_points = scene.spots(np.mgrid[: scene.size[0] : 8, : scene.size[1] : 8].reshape(2, -1).T.astype(float))
        surfaces = {
            scene_time: KDTree(scene.truth(surface_points, scene_time).positions) for scene_time in self.targets_by_time
        }
        return np.concatenate(
            [surfaces[scene_time].query(targets)[0] for scene_time, targets in self.targets_by_time.items()]
        )

    def _check_tracks(self, tracks):
        for received in (self.harness.tracks, self.predicted, self.surfaces, self.targets):
            del received[:-1]
        scene_time, is_live, has_right = self.camera.history[to_nanoseconds(tracks.header.stamp)]
        measured_points = [
            point
            for point in tracks.points
            if point.state == TrackedPoint.MEASURED and (tracks.epoch, point.id) in self._surface_points
        ]
        self.counts["tracks"] += 1
        if measured_points:
            scene = next(scene for scene in self.camera.scenes if scene.size[0] == tracks.image_width)
            truth = scene.truth(
                np.array([self._surface_points[tracks.epoch, point.id] for point in measured_points]), scene_time
            )
            is_measured_3d = np.array([point.state_3d == TrackedPoint.MEASURED for point in measured_points])
            pixel_errors = np.linalg.norm([(point.u, point.v) for point in measured_points] - truth.pixels, axis=1)
            position_errors = np.linalg.norm(
                [(point.position.x, point.position.y, point.position.z) for point in measured_points] - truth.positions,
                axis=1,
            )
            is_outlier = ~(pixel_errors <= 8) | (is_measured_3d & ~(position_errors <= 0.004))
            self.counts.update(
                measured=len(measured_points),
                measured_3d=int(is_measured_3d.sum()),
                within_2_px=int((pixel_errors < 2).sum()),
                within_1_mm=int((position_errors[is_measured_3d] < 0.001).sum()),
                outliers=int(is_outlier.sum()),
                frozen=int(not is_live),
                measured_3d_without_right=int(is_measured_3d.any() and not has_right),
            )

    def add_points(self, pixels):
        self.harness.wait_until(
            lambda: self.harness.tracks and time.time_ns() - to_nanoseconds(self.harness.tracks[-1].header.stamp) < 1e9
        )
        stamp = self.harness.tracks[-1].header.stamp
        response = self.harness.add_points(pixels, stamp=stamp)
        scene_time = self.camera.history[to_nanoseconds(stamp)][0]
        surface_points = self.camera.scenes[self.camera.scene_index].spots(pixels, scene_time)
        self._surface_points |= {
            (response.epoch, point_id): point for point_id, point in zip(response.ids, surface_points, strict=True)
        }
        return [point_id for point_id in response.ids if point_id >= 0]

    def start_scan(self):
        """Retries, because a calibration that follows a new image size clears the points."""
        scene = self.camera.scenes[self.camera.scene_index]
        tracks = self.harness.tracks

        def try_start_scan():
            if not (tracks and tracks[-1].image_width == scene.size[0]):
                return False
            if not tracks[-1].points:
                self.add_points(scene.grid(4))
            return self.harness.call_service(StartScan, "start_scan", speed=0.002, spacing=0.003).success

        self.harness.wait_until(try_start_scan, 90)
        self.wait_for_targets()

    def wait_for_targets(self):
        self.targets.clear()
        self.harness.wait_until(lambda: self.targets and self.has_surface_status(Surface.OK), 60)

    def has_surface_status(self, *statuses):
        return self.surfaces and self.surfaces[-1].status in statuses

    def has_diagnostic(self, node, expected_text):
        latest = [status.message for status in self.harness.list_statuses() if status.name.endswith(node)][-1:]
        return any(expected_text in message for message in latest)

    def inject_fault(self, fault, expected_text):
        self.camera.fault = fault
        self.harness.wait_until(
            lambda: (
                self.has_diagnostic("tracker", expected_text)
                and self.has_surface_status(Surface.STALE, Surface.TOO_FEW_POINTS)
            )
        )
        self.harness.wait_until(lambda: all(point.state_3d == TrackedPoint.LOST for point in self.predicted[-1].points))
        self.camera.fault = None
        self.wait_for_targets()
        self.harness.wait_until(lambda: not self.has_diagnostic("tracker", expected_text))

    def run_fault_cycle(self):
        extra_ids = self.add_points(self.camera.scenes[self.camera.scene_index].queries(12))
        self.inject_fault("stopped", "no images")
        self.inject_fault("frozen", "frozen")
        self.inject_fault("left only", "right/image_raw")
        assert not any(self.harness.call_service(RemovePoints, "remove_points", ids=extra_ids).reasons)
        self.camera.scene_index = 1 - self.camera.scene_index
        self.harness.wait_until(lambda: self.has_surface_status(Surface.NEW_EPOCH))
        self.start_scan()
        self.camera.fault = "looped"
        self.harness.wait_until(lambda: self.has_surface_status(Surface.NEW_EPOCH))
        self.camera.fault = None
        self.start_scan()

    def restart_node(self, name):
        self.nodes[name].kill()
        self.nodes[name].wait()
        self.harness.wait_until(lambda: name == "scan_target" or self.has_surface_status(Surface.STALE))
        self.harness.spin_for(0.3)
        self.harness.tracks.clear()
        self.nodes[name] = self.harness.start_node(name)
        if name == "predictor":
            self.wait_for_targets()
        else:
            self.start_scan()

    def get_resident_megabytes(self):
        statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in self.nodes.values())
        return [int(status.split("VmRSS:")[1].split()[0]) / 1024 for status in statuses]


def test_nodes_recover_from_every_fault_without_false_measurements(harness, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # four processes may have only two cores
    scenario = SoakScenario(harness)
    end = time.monotonic() + 60 * float(os.environ.get("STIR_SOAK_MINUTES", 0))
    memory = []
    scenario.start_scan()
    harness.wait_until(lambda: sum(map(len, scenario.targets_by_time.values())) > 200, 60)
    initial_memory = scenario.get_resident_megabytes()
    while not memory or time.monotonic() < end:
        scenario.run_fault_cycle()
        harness.spin_for(min(max(end - time.monotonic(), 0), 30))
        memory.append(scenario.get_resident_megabytes())
    for name in NODES:
        scenario.restart_node(name)
    standoffs = scenario.compute_standoffs()
    print(len(memory), "cycles", dict(scenario.counts), "MB:", np.round(memory).T.tolist())
    print(f"{len(standoffs)} targets, {standoffs.min():.4f} to {standoffs.max():.4f} m from the tissue")
    assert standoffs.min() > DEFAULT_STANDOFF - 0.002
    assert standoffs.max() < DEFAULT_STANDOFF + 0.003
    assert scenario.counts["measured"] > 1000
    assert scenario.counts["outliers"] == 0
    assert scenario.counts["frozen"] == 0
    assert scenario.counts["measured_3d_without_right"] == 0
    assert scenario.counts["within_2_px"] > 0.9 * scenario.counts["measured"]
    assert scenario.counts["within_1_mm"] > 0.9 * scenario.counts["measured_3d"]
    assert 0.9 * scenario.counts["measured_3d"] > 0.5 * scenario.counts["measured"]
    assert memory[0] == pytest.approx(initial_memory, abs=80), (
        "one cycle, including its second image size, uses little memory"
    )
    if len(memory) > 1:
        assert memory[-1] == pytest.approx(memory[len(memory) // 4], abs=30)
