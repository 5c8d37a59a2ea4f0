"""The `evaluator` node: scores a running tracker node, and optionally a forecaster, on a dataset."""

import threading
import time
import warnings
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rclpy.qos import DurabilityPolicy, QoSProfile
from stir_msgs.msg import Scores

from stir_tracking.datasets.clips import ClipEntry
from stir_tracking.datasets.dataset import has_anchors, open_dataset
from stir_tracking.errors import StirError
from stir_tracking.evaluation.clip_result import (
    CONTROL,
    FORECASTERS,
    HOLD,
    TRACKERS,
    ClipResult,
    ClipResults,
    MethodKey,
)
from stir_tracking.evaluation.metric_definitions import format_score_table
from stir_tracking.evaluation.metrics import compute_metrics
from stir_tracking.evaluation.report.writer import TABLE_FILES
from stir_tracking.evaluation.results import RESULT_FILES, write_results
from stir_tracking.evaluation.running.forecasting import forecast_clip
from stir_tracking.evaluation.running.runner import create_evaluation_config, evaluate_entry
from stir_tracking.ros.base.node import ShutdownFlag, StirNode, spin_node
from stir_tracking.ros.evaluator.remote_tracker import CONNECTION_DELAY, RemoteTracker
from stir_tracking.ros.evaluator.service_clients import RemoteForecaster, wait_until
from stir_tracking.settings import EvaluationSettings, EvaluatorNodeSettings, TrackerSettings
from stir_tracking.utils.output_directory import check_replaceable, stage_outputs

EXIT_SUCCESS = 0
EXIT_CLIPS_FAILED = 3
EXIT_INTERRUPTED = 130


class EvaluatorNode(StirNode):
    def __init__(self) -> None:
        super().__init__("evaluator")
        self._settings = self.declare_settings(EvaluatorNodeSettings)
        evaluation_settings = self.declare_settings(EvaluationSettings)
        if evaluation_settings.segments:
            raise StirError("`segments` cannot be scored through a node: use stir evaluate")
        self._dataset = open_dataset(Path(self._settings.dataset), evaluation_settings)
        has_forecasts = has_anchors(self._dataset)
        self._tracker_key = MethodKey(TRACKERS, self._settings.name)
        self._forecaster_key = None
        if has_forecasts and self._settings.forecaster:
            self._forecaster_key = MethodKey(FORECASTERS, self._settings.forecaster)
        remote_keys = [key for key in (self._tracker_key, self._forecaster_key) if key]
        reference_keys = [CONTROL, HOLD] if has_forecasts else [CONTROL]
        self._local_keys = [key for key in reference_keys if key not in remote_keys]
        self._method_keys = remote_keys + self._local_keys
        self._config = create_evaluation_config(
            self._dataset, self._local_keys, TrackerSettings(), evaluation_settings, is_hardware_shared=False
        )

        self._tracker = RemoteTracker(self, self._settings)
        self._forecaster = RemoteForecaster(self, self._settings.timeout)
        self._forecaster.uses_intermediate_frames = evaluation_settings.dense
        latched_qos = QoSProfile(depth=100, durability=DurabilityPolicy.TRANSIENT_LOCAL)
        self._scores_publisher = self.create_publisher(Scores, "scores", latched_qos)
        self.create_steady_timer(0.1, self._tracker.subscription.match_publishers)
        warnings.showwarning = lambda message, *_, **__: self.get_logger().warning(str(message))

    def run(self, spin_executor: Callable[[], None], shutdown: ShutdownFlag) -> int:
        """Evaluate in the main thread, where SIGINT interrupts any wait, and spin the executor in another."""
        executor_thread = threading.Thread(target=spin_executor)
        executor_thread.start()
        try:
            shutdown.should_interrupt = True
            return EXIT_INTERRUPTED if shutdown.is_set else self._run_evaluation()
        except KeyboardInterrupt:
            return EXIT_INTERRUPTED
        except OSError as error:
            raise StirError(str(error)) from error
        finally:
            shutdown.is_set = True
            executor_thread.join()

    def _run_evaluation(self) -> int:
        output_directory = Path(self._settings.out)
        check_replaceable(output_directory, TABLE_FILES)
        with stage_outputs(output_directory, "evaluator", RESULT_FILES) as staging_directory:
            self._wait_for_nodes()
            results = self._evaluate_dataset(staging_directory)
        for key in self._method_keys:
            metrics = dict(results[key.section].get(key.name, {}))
            latencies = {f"latency_ms_{name}": value for name, value in metrics.pop("latency_ms", {}).items()}
            self._publish_scores(key, "", latencies | metrics)
        self.get_logger().info(f"\n{format_score_table(results)}\nSee {output_directory / 'report.html'}")
        time.sleep(CONNECTION_DELAY)
        return EXIT_CLIPS_FAILED if results["failures"] else EXIT_SUCCESS

    def _wait_for_nodes(self) -> None:
        timeout = self._settings.start_timeout
        if not wait_until(self._tracker.is_connected, timeout):
            raise StirError(
                f"no tracker in {self.get_namespace()}: start a node that subscribes to left/image_raw, "
                "publishes tracks and provides add_points"
            )
        client = self._forecaster.client
        if self._forecaster_key and not wait_until(client.is_ready, timeout):
            raise StirError(f"no node provides {client.name}: start the predictor, or leave `forecaster` empty")
        time.sleep(CONNECTION_DELAY)
        if self._forecaster_key:
            self._forecaster.warm_up(timeout)

    def _evaluate_dataset(self, staging_directory: Path) -> dict[str, Any]:
        """Score every clip, write the result files, and return the content of results.json."""
        clip_results: ClipResults = {}
        for number, entry in enumerate(self._dataset.entries, 1):
            self.get_logger().info(f"clip {number} of {len(self._dataset.entries)}: {entry.key}")
            clip_results[entry.key] = self._evaluate_entry(entry)
            for key, clip_result in clip_results[entry.key].items():
                self._publish_scores(key, entry.key, compute_metrics(clip_result.sums))

        recorded_settings = asdict(self._config.evaluation) | asdict(self._settings)
        del recorded_settings["dataset"]
        return write_results(self._dataset, clip_results, self._method_keys, recorded_settings, staging_directory)

    def _evaluate_entry(self, entry: ClipEntry) -> dict[MethodKey, ClipResult]:
        try:
            clip = entry.open()
        except StirError as error:
            return {key: ClipResult(failure=str(error)) for key in self._method_keys}
        results = {self._tracker_key: self._tracker.evaluate_clip(clip)}
        if self._forecaster_key:
            results[self._forecaster_key] = forecast_clip(entry.key, clip, self._forecaster, self._config.evaluation)
        return results | evaluate_entry(entry, self._local_keys, self._config)

    def _publish_scores(self, key: MethodKey, clip_name: str, metrics: dict[str, float]) -> None:
        """An empty `clip_name` marks the totals over the dataset."""
        values = list(map(float, metrics.values()))
        message = Scores(name=key.name, clip=clip_name, metrics=list(metrics), values=values)
        message.header.stamp = self.get_clock().now().to_msg()
        self._scores_publisher.publish(message)


def main() -> int:
    return spin_node(EvaluatorNode)
