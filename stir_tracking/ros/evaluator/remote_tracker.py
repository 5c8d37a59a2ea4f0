"""Publishes a clip on the camera topics, and scores the tracks of any node that has the tracker's interface."""

import queue
import time
from collections import deque
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from rclpy.node import Node
from std_srvs.srv import Trigger
from stir_msgs.msg import TrackedPoint, TrackedPoints
from stir_msgs.srv import AddPoints

from stir_tracking.datasets.clips import Clip
from stir_tracking.errors import StirError
from stir_tracking.evaluation.clip_result import ClipResult
from stir_tracking.evaluation.frame_scoring import FramePrediction
from stir_tracking.evaluation.running.clip_scorer import ClipScorer, read_scored_frames
from stir_tracking.frames import Frame
from stir_tracking.ros.base.subscriptions import AdaptiveSubscription
from stir_tracking.ros.camera.stereo_publisher import StereoPublisher
from stir_tracking.ros.evaluator.service_clients import BlockingServiceClient, RemoteNodeError, wait_until
from stir_tracking.ros.messages.convert import from_nanoseconds, to_nanoseconds, to_point_messages
from stir_tracking.settings import EvaluatorNodeSettings

MAX_CONSECUTIVE_TIMEOUTS = 3  # after which the rest of the clip is scored as dropped
CONNECTION_DELAY = 0.3  # seconds for a calibration to arrive, or for both endpoints of a topic to match


class _PendingFrame(NamedTuple):
    """A published frame whose tracks have not arrived yet."""

    frame_index: int
    frame: Frame
    stamp_nanoseconds: int
    deadline: float


class RemoteTracker:
    def __init__(self, node: Node, settings: EvaluatorNodeSettings) -> None:
        self._clock = node.get_clock()
        self._settings = settings
        self._publisher = StereoPublisher(node)
        self._reset_client = BlockingServiceClient(node, Trigger, "reset", settings.timeout)
        self._add_points_client = BlockingServiceClient(node, AddPoints, "add_points", settings.timeout)
        self._tracks_queue: queue.Queue[TrackedPoints] = queue.Queue()
        self.subscription = AdaptiveSubscription(
            node, [(TrackedPoints, node.resolve_topic_name("tracks"))], self._tracks_queue.put, "auto"
        )
        self._last_stamp_nanoseconds = 0

    def is_connected(self) -> bool:
        return bool(
            self._add_points_client.is_ready()
            and self.subscription.has_publisher
            and self._publisher.left_publisher.get_subscription_count()
        )

    def evaluate_clip(self, clip: Clip) -> ClipResult:
        """Publish and score `clip`. After an error, its remaining frames are scored as dropped."""
        self._scorer = ClipScorer(clip, should_collect_failure_cases=True)
        self._pending: deque[_PendingFrame] = deque()
        self._point_count = len(clip.queries.pixels)
        self._timeout_count = 0
        frames = read_scored_frames(clip)
        try:
            frame_index, frame, _ = next(frames)
            stamp_offset = self._start_clip(clip, frame_index, frame)
            start_time = time.monotonic() - frame.stamp
            for frame_index, frame, _ in frames:
                if self._settings.pace == "real_time":
                    self._score_pending(deadline=start_time + frame.stamp)
                    time.sleep(max(start_time + frame.stamp - time.monotonic(), 0))
                stamp_nanoseconds = stamp_offset + round(1e9 * frame.stamp)
                self._pending.append(self._publish_frame(clip, frame_index, frame, stamp_nanoseconds))
                if self._settings.pace == "lock_step":
                    self._score_pending()
            self._score_pending()
        except StirError as error:
            with suppress(StirError):
                for pending in self._pending:
                    self._score_missing(pending.frame_index, pending.frame)
                for frame_index, frame, _ in frames:
                    self._score_missing(frame_index, frame)
            return replace(self._scorer.compute_result(str(error)), has_crashed=isinstance(error, RemoteNodeError))
        return self._scorer.compute_result()

    def _start_clip(self, clip: Clip, frame_index: int, frame: Frame) -> int:
        """Reset the tracker and add the queries on the first frame.

        Return the offset in nanoseconds for the clip's stamps, which keeps them increasing across clips.
        """
        if not self.is_connected():
            if not wait_until(self.is_connected, self._settings.timeout):
                raise RemoteNodeError("the tracker has disconnected")
            time.sleep(CONNECTION_DELAY)
        self._reset_client.call()
        stamp_nanoseconds = max(self._clock.now().nanoseconds, self._last_stamp_nanoseconds + 10**9)
        stamp = from_nanoseconds(stamp_nanoseconds)
        self._publisher.publish_calibration(clip.get_camera(frame.stamp), frame.size, stamp)
        time.sleep(CONNECTION_DELAY)
        deadline = self._publish_frame(clip, frame_index, frame, stamp_nanoseconds).deadline
        tracks = self._receive_tracks(deadline)
        while tracks is not None and tracks.header.stamp != stamp:
            tracks = self._receive_tracks(deadline)
        if tracks is None:
            raise RemoteNodeError(f"no tracks for the first frame within {self._settings.timeout:g} s")
        pixels = clip.query_pixels
        self._point_ids = list(self._add_points_client.call(stamp=stamp, pixels=to_point_messages(pixels)).ids)
        if len(self._point_ids) != len(pixels):
            raise RemoteNodeError(f"add_points returned {len(self._point_ids)} ids for {len(pixels)} points")
        self._latest_sample = FramePrediction.create_missing(self._point_count)._replace(
            pixels=pixels,
            measured=np.ones(len(pixels)),
            measured_3d=np.zeros(len(pixels)),
            latency=tracks.latency.compute_time,
        )
        self._scorer.record_frame(frame_index, frame, self._latest_sample)
        return stamp_nanoseconds - round(1e9 * frame.stamp)

    def _publish_frame(self, clip: Clip, frame_index: int, frame: Frame, stamp_nanoseconds: int) -> _PendingFrame:
        self._last_stamp_nanoseconds = stamp_nanoseconds
        camera = clip.get_camera(frame.stamp)
        # Where the calibration is invalid, omit the right image: the node would keep using the last valid one.
        published_frame = replace(frame, right=None) if clip.camera and not camera else frame
        self._publisher.publish_frame(published_frame, camera, from_nanoseconds(stamp_nanoseconds))
        return _PendingFrame(frame_index, frame, stamp_nanoseconds, time.monotonic() + self._settings.timeout)

    def _score_pending(self, deadline: float = np.inf) -> None:
        """Score pending frames as their tracks arrive or time out, until none is left or `deadline` has passed."""
        while self._pending:
            tracks = self._receive_tracks(min(deadline, self._pending[0].deadline))
            if tracks is not None:
                self._score_tracks(tracks)
            elif time.monotonic() < self._pending[0].deadline:
                return
            else:
                pending = self._pending.popleft()
                self._score_missing(pending.frame_index, pending.frame)
                self._timeout_count += 1
                if self._timeout_count == MAX_CONSECUTIVE_TIMEOUTS:
                    first_index = pending.frame_index - MAX_CONSECUTIVE_TIMEOUTS + 1
                    raise RemoteNodeError(f"the tracker stopped responding at frame {first_index}")

    def _score_tracks(self, tracks: TrackedPoints) -> None:
        """Score the frame of `tracks`, and the earlier pending frames as dropped.

        A dropped frame is scored with what a controller would have: the last positions, and no measured flags.
        """
        stamp_nanoseconds = to_nanoseconds(tracks.header.stamp)
        while self._pending and self._pending[0].stamp_nanoseconds <= stamp_nanoseconds:
            pending = self._pending.popleft()
            is_dropped = pending.stamp_nanoseconds != stamp_nanoseconds
            if is_dropped:
                self._latest_sample = FramePrediction.create_missing(self._point_count)._replace(
                    pixels=self._latest_sample.pixels, positions=self._latest_sample.positions
                )
            else:
                self._latest_sample = self._to_sample(tracks)
            self._timeout_count = 0
            self._scorer.record_frame(pending.frame_index, pending.frame, self._latest_sample, is_dropped=is_dropped)

    def _score_missing(self, frame_index: int, frame: Frame) -> None:
        self._scorer.record_frame(
            frame_index, frame, FramePrediction.create_missing(self._point_count), is_dropped=True
        )

    def _receive_tracks(self, deadline: float) -> TrackedPoints | None:
        try:
            return self._tracks_queue.get(timeout=max(deadline - time.monotonic(), 0))
        except queue.Empty:
            return None

    def _to_sample(self, tracks: TrackedPoints) -> FramePrediction:
        """Points that are absent from `tracks` are NaN."""
        rows_by_id = {
            point.id: (
                *(point.u, point.v, point.state == TrackedPoint.MEASURED),
                *(point.position.x, point.position.y, point.position.z, point.state_3d == TrackedPoint.MEASURED),
                point.pixel_variance,
            )
            for point in tracks.points
        }
        rows = np.array([rows_by_id.get(point_id, (np.nan,) * 8) for point_id in self._point_ids], float)
        pixels = rows[:, :2]
        measured = rows[:, 2]
        if ((measured == 1) & ~np.isfinite(pixels.sum(1))).any():
            raise RemoteNodeError("the tracker reports a point as measured, but its pixel is NaN or infinite")
        compute_time = tracks.latency.compute_time if tracks.latency.compute_time > 0 else np.nan  # 0 means unset
        return FramePrediction(pixels, measured, rows[:, 3:6], rows[:, 6], compute_time).mask_stale_points(rows[:, 7])
