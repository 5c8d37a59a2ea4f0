"""The `warp` forecaster, and the frames that the evaluator passes to it."""

import cv2
import numpy as np
import pytest
from helpers import read_json, run_cli

from benchmarks.warp import compute_error_ratios
from stir_tracking import StirError
from stir_tracking.datasets import surgwmbench
from stir_tracking.datasets.clips import ANCHORS, Clip, Labels
from stir_tracking.evaluation.running.forecasting import forecast_clip
from stir_tracking.forecasting.catalogue import make_forecaster
from stir_tracking.forecasting.forecasters import CopyForecaster, Forecast
from stir_tracking.forecasting.warp import WarpForecaster
from stir_tracking.frames import Frame
from stir_tracking.settings import EvaluationSettings
from stir_tracking.sources.images import read_image
from stir_tracking.sources.recording import FrameSource

SIZE = (400, 300)
LINEAR_PATH = np.array([100.0, 150]) + np.arange(17)[:, None] * [2, -1]  # four frames per step
HISTORY = LINEAR_PATH[::4]
NEXT_POINT = LINEAR_PATH[-1] + [8, -4]


@pytest.fixture(scope="module")
def warp():
    return make_forecaster("warp")


def render_tip(path):
    """Return one image per point of `path`: a small textured disc there, over a static background."""
    rng = np.random.default_rng(0)
    background, tip = (cv2.resize(rng.integers(0, 255, (50, 66, 3), np.uint8), SIZE) for _ in range(2))
    mask = cv2.circle(np.zeros_like(tip), (200, 150), 22, (1, 1, 1), -1)
    shifts = (np.column_stack([np.eye(2), point - (200, 150)]) for point in path)
    return [
        np.where(cv2.warpAffine(mask, shift, SIZE), cv2.warpAffine(tip, shift, SIZE), background) for shift in shifts
    ]


@pytest.fixture(scope="module")
def images():
    return render_tip(LINEAR_PATH)


def test_pan_is_extrapolated_better_than_by_copying(warp, open_scene):
    source = open_scene.frame(0).left
    images = [source[50:350, 200 - 2 * index : 600 - 2 * index].copy() for index in range(28)]
    history = np.array([[100.0 + 6 * index, 50] for index in range(5)])
    for context in (images[:13:3], images[:13]):
        forecast = warp.forecast(history, 5, SIZE, context)
        assert cv2.PSNR(forecast.images[0], images[15]) > cv2.PSNR(images[12], images[15]) + 3
        assert cv2.PSNR(forecast.images[4], images[27]) > cv2.PSNR(images[12], images[27]) + 1
        assert forecast.pixels[0] == pytest.approx([130, 50], abs=2)


def predict_after_speed_changes(forecaster):
    """Return the predicted displacement after a stop and after an acceleration, both within the last step."""
    displacements = []
    for indices in ([15, 16, 16], [12, 13, 14]):
        path = LINEAR_PATH.copy()
        path[13:16] = LINEAR_PATH[indices]
        displacements.append(forecaster.forecast_pixels(HISTORY[None], 1, SIZE, render_tip(path))[0, 0] - HISTORY[-1])
    return displacements


def test_intermediate_frames_distinguish_stop_from_acceleration(warp):
    after_stop, after_acceleration = predict_after_speed_changes(warp)
    assert after_stop[0] < 4
    assert after_acceleration[0] > 8
    assert after_acceleration[1] < -4


def test_sparse_warp_ignores_intermediate_frames():
    np.testing.assert_array_equal(*predict_after_speed_changes(make_forecaster("sparse_warp")))


@pytest.mark.parametrize("frame_stride", [1, 4])
def test_frames_reduce_error_from_noisy_history(warp, images, frame_stride):
    histories = HISTORY + np.random.default_rng(1).normal(0, 4, (12, 5, 2))
    warp_pixels = warp.forecast_pixels(histories, 1, SIZE, images[::frame_stride])[:, 0]
    default_pixels = make_forecaster("default").forecast_pixels(histories, 1, SIZE)[:, 0]
    warp_error, default_error = np.linalg.norm([warp_pixels, default_pixels] - NEXT_POINT, axis=2).mean(1)
    assert warp_error < 0.7 * default_error


@pytest.mark.parametrize("frame_stride", [1, 4])
@pytest.mark.parametrize("known_rows", [[0, 1], [2], [0, 4]])
def test_frames_replace_masked_history_rows(warp, images, frame_stride, known_rows):
    histories = np.full((1, 5, 2), np.nan)
    histories[0, known_rows] = HISTORY[known_rows]
    assert warp.forecast_pixels(histories, 1, SIZE, images[::frame_stride])[0, 0] == pytest.approx(NEXT_POINT, abs=2.5)


def test_images_may_be_smaller_than_size(warp, images):
    reference = warp.forecast(HISTORY, 3, images=images)
    scaled = warp.forecast(3 * HISTORY + 1, 3, (1200, 900), images)
    assert scaled.pixels == pytest.approx(3 * reference.pixels + 1, abs=0.1)
    assert scaled.variances == pytest.approx(9 * reference.variances, rel=0.05)
    assert scaled.images[0].shape == (300, 400, 3)


@pytest.mark.parametrize(
    ("row_count", "image_count"), [(1, 1), (1, 3), (2, 5), (5, 1), (5, 2), (5, 6), (9, 9), (9, 17)]
)
def test_any_row_and_image_count_gives_valid_forecast(warp, row_count, image_count):
    def compute_path(count):
        times = np.linspace(0, 16, count) if 1 < row_count < image_count else 16 - 2 * np.arange(count)[::-1]
        return LINEAR_PATH[0] + np.outer(times, [2, -1])

    history = compute_path(row_count)
    forecast = warp.forecast(history, 20, SIZE, render_tip(compute_path(image_count)))
    velocity = history[-1] - history[-2] if row_count > 1 else np.zeros(2)
    assert np.linalg.norm(forecast.pixels[0] - history[-1] - velocity) < 0.5 * np.linalg.norm(velocity) + 1e-6
    assert len(forecast.images) == 20
    assert forecast.variances[0] > 0
    assert (np.diff(forecast.variances) >= 0).all()


def test_history_is_used_when_images_are_blank(warp):
    pixels = warp.forecast_pixels(HISTORY[None], 1, SIZE, [np.zeros((300, 400, 3), np.uint8)] * 17)
    assert pixels[0, 0] == pytest.approx(NEXT_POINT, abs=3.5)


@pytest.mark.parametrize("offset", [-500, 1e5])
def test_history_is_used_when_point_is_outside_image(warp, images, offset):
    pixels = warp.forecast_pixels(HISTORY[None] + offset, 1, SIZE, images)
    assert pixels[0, 0] - offset == pytest.approx(NEXT_POINT, abs=3.5)


def test_linear_history_overrides_passing_instrument(warp, images):
    history = LINEAR_PATH[0] + np.arange(5)[:, None] * [1, 0]
    moving_images = [np.roll(images[0], 6 * index, 0) for index in range(17)]
    pixels = warp.forecast_pixels(history[None], 1, SIZE, moving_images)
    assert pixels[0, 0] == pytest.approx(history[-1] + [1, 0], abs=3)


def test_zero_height_is_rejected(warp, images):
    with pytest.raises(StirError, match="400x0"):
        warp.forecast(LINEAR_PATH[:2], 1, (400, 0), images[:2])


def test_float_images_are_rejected(warp):
    with pytest.raises(StirError, match="uint8"):
        warp.forecast(LINEAR_PATH[:2], 1, SIZE, [np.zeros((300, 400, 3))] * 2)


def test_too_many_steps_are_rejected(warp):
    with pytest.raises(StirError, match="1 to 100"):
        warp.forecast(np.ones((2, 2)), 101)


class DenseInputRecorder(CopyForecaster):
    """Requests the intermediate frames, and records the history length and images of each call."""

    uses_intermediate_frames = True

    def __init__(self):
        self.calls = []

    def _extrapolate_history(self, history, known_rows, steps, size, images):
        self.calls.append((len(history), images))
        return super()._extrapolate_history(history, known_rows, steps, size, images)._replace(images=())


def test_evaluator_passes_every_frame_up_to_fifth_anchor(surgwmbench_root):
    entry = surgwmbench.find_clips(surgwmbench_root, "test")[0]
    recorder = DenseInputRecorder()
    assert not forecast_clip(entry.key, entry.open(), recorder, EvaluationSettings()).failure
    past_frames = np.array([read_image(path) for path in surgwmbench.list_frame_paths(entry)[:13]])
    for row_count, images in recorder.calls:
        assert np.array_equal(images, past_frames if row_count == 5 else past_frames[::3])


def test_evaluator_subsamples_long_context_back_from_fifth_anchor():
    frames = [Frame(np.full((32, 32, 3), min(index, 255), np.uint8), stamp=index) for index in range(480)]
    labels = {25.0 * index: Labels(np.ones((1, 2))) for index in range(20)}
    clip = Clip(ANCHORS, lambda: FrameSource(frames.__iter__, 480, 1, False), (32, 32), 480, labels[100], labels)
    recorder = DenseInputRecorder()
    forecast_clip("long", clip, recorder, EvaluationSettings())
    assert [image[0, 0, 0] for image in recorder.calls[0][1]] == list(range(1, 101, 3))


@pytest.mark.parametrize("clip", ["joint-1", "joint-3"])
def test_warp_accuracy_on_real_clips(data, clip):
    ratios = compute_error_ratios(data / "clips" / clip, stride=7, names=("default", "warp"))
    assert (ratios["warp"] < 0.9 * ratios["default"]).all()
    assert ratios["warp"][0] < 1


def test_results_flag_use_of_intermediate_frames(surgwmbench_root, tmp_path, monkeypatch):
    # Rendering and scoring frames would take half a minute.
    monkeypatch.setattr(
        WarpForecaster, "forecast", lambda _, history, steps, *inputs: Forecast(np.ones((steps, 2)), np.ones(steps))
    )
    monkeypatch.setattr(WarpForecaster, "forecast_pixels", lambda _, histories, *inputs: np.ones((1, 15, 2)))
    run_cli("evaluate", surgwmbench_root, "--forecaster", "warp", "--forecaster", "sparse_warp", "--out", tmp_path)
    methods = read_json(tmp_path / "results.json")["methods"]["forecasters"]
    assert list(methods) == ["warp"]
    assert "more than the benchmark" in methods["warp"]["back_end"]
