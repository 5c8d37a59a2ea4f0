"""The variances and 3D results that a plug-in may return, and their validation."""

import re
import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
from helpers import run_tracker, stack_field

from stir_tracking import StirError, Tracker
from stir_tracking.sources.synthetic import SyntheticScene

SCENE = SyntheticScene((320, 256), seed=2, instrument=False)
QUERIES = np.array([[230.0, 70], [90, 150]])
POSITIONS = np.array([[0.011, -0.012, 0.07], [-0.02, 0.003, 0.09]])
COVARIANCES = np.array([[[2, 1, 0], [1, 3, 0], [0, 0, 9]], np.eye(3)]) * 1e-6
RESULT = {"pixels": QUERIES, "visible": [1, 1], "variances": [4, 9], "positions": POSITIONS, "covariances": COVARIANCES}


@pytest.fixture(scope="module")
def frames():
    return list(SCENE.frames(5))


@pytest.fixture
def install_plugin(monkeypatch):
    """Registers a class as a plug-in module's attribute, and returns the tracker name."""

    def install(plugin_class, module_name="stub_plugin"):
        module = ModuleType(module_name)
        module.Plugin = plugin_class
        monkeypatch.setitem(sys.modules, module_name, module)
        return f"{module_name}:Plugin"

    return install


def make_scripted_plugin(*results, is_stereo=True):
    """Return a plug-in class that returns `results` in order, and records the arguments of each call."""

    class ScriptedPlugin:
        uses_stereo = is_stereo

        def __init__(self, *arguments):
            self.calls.append(arguments)
            self.results = iter(results)

        def step(self, *arguments):
            self.calls.append(arguments)
            return next(self.results)

    ScriptedPlugin.calls = []
    return ScriptedPlugin


def test_positions_and_covariances_pass_through(install_plugin, frames):
    tracker = Tracker(install_plugin(make_scripted_plugin(RESULT)), camera=SCENE.camera)
    tracks = run_tracker(tracker, frames[:2], QUERIES)[-1]
    assert list(tracks.states_3d) == ["measured"] * 2
    assert list(tracks.pixel_variances) == [4, 9]
    assert tracks.positions == pytest.approx(POSITIONS)
    assert tracks.covariances == pytest.approx(COVARIANCES, rel=0.02)


def test_stereo_plugin_receives_both_images_and_camera(install_plugin, frames):
    plugin = make_scripted_plugin(RESULT, RESULT)
    run_tracker(
        Tracker(install_plugin(plugin), camera=SCENE.camera), [*frames[:2], replace(frames[2], right=None)], QUERIES
    )
    (left, pixels, right, camera), stereo_arguments, mono_arguments = plugin.calls
    assert (left == frames[0].left).all()
    assert (right == frames[0].right).all()
    assert camera == SCENE.camera
    assert pixels == pytest.approx(QUERIES)
    assert (stereo_arguments[1] == frames[1].right).all()
    assert mono_arguments[1] is None


def test_stereo_plugin_without_calibration_tracks_in_2d(install_plugin, frames):
    plugin = make_scripted_plugin(RESULT)
    tracks = run_tracker(Tracker(install_plugin(plugin)), frames[:2], QUERIES)[-1]
    assert plugin.calls[0][2:] == (None, None)
    assert np.isnan(tracks.positions).all()
    assert tracks.states[0] == "measured"


def test_position_that_is_not_visible_is_predicted(install_plugin, frames):
    estimated = RESULT | {"positions": POSITIONS * 1.1, "visible_3d": [False, True]}
    unknown = RESULT | {"positions": POSITIONS * np.nan}
    occluded = RESULT | {"visible": [0, 1]}
    name = install_plugin(make_scripted_plugin(RESULT, estimated, unknown, occluded))
    history = run_tracker(Tracker(name, camera=SCENE.camera), frames, QUERIES)
    assert list(stack_field(history, "states_3d")[1:, 0]) == ["measured", "predicted", "predicted", "predicted"]
    assert stack_field(history, "positions")[1:, 0, 2] == pytest.approx([0.07, 0.077, 0.077, 0.07])


def test_variances_of_both_views_determine_covariance(install_plugin, frames):
    class StaticPlugin:
        def __init__(self, image, pixels):
            self.pixels = pixels

        def step(self, image):
            return {"pixels": self.pixels, "visible": [True] * 2, "variances": [0.5] * 2}

    tracks = run_tracker(Tracker(install_plugin(StaticPlugin), camera=SCENE.camera), frames[:2], QUERIES)[-1]
    metres_per_pixel = tracks.positions[:, 2] ** 2 / (SCENE.camera.focal_length * SCENE.camera.baseline)
    assert tracks.covariances[:, 2, 2] == pytest.approx(metres_per_pixel**2 * (0.5 + 0.5), rel=0.02)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (None, "must return (pixels, visible)"),
        ((QUERIES, [1, 1], [4, 9]), "must return (pixels, visible)"),
        ({"pixels": QUERIES}, "must return visible too"),
        (RESULT | {"variance": [1, 1]}, "'variance': the keys are"),
        (RESULT | {"positions": None}, "must return positions too"),
        (RESULT | {"variances": np.ones((2, 2))}, "variances of shape (2,), not (2, 2)"),
        (RESULT | {"variances": [1, -1]}, "the variance -1.0"),
        (RESULT | {"variances": [0, 1]}, "the variance 0.0"),
        (RESULT | {"variances": [1, np.nan]}, "the variance nan"),
        (RESULT | {"positions": 1000 * POSITIONS}, "in metres"),
        (RESULT | {"positions": -POSITIONS}, "in metres"),
        (RESULT | {"positions": POSITIONS * np.nan, "visible_3d": [1, 0]}, "marks visible in 3D"),
        (RESULT | {"visible_3d": [2, 0]}, "from 0 to 1"),
        (RESULT | {"covariances": -COVARIANCES}, "positive definite"),
        (RESULT | {"covariances": np.triu(COVARIANCES)}, "symmetric"),
        (RESULT | {"covariances": COVARIANCES * np.nan}, "finite"),
    ],
)
def test_invalid_result_is_rejected(result, message, install_plugin, frames):
    tracker = Tracker(install_plugin(make_scripted_plugin(result)), camera=SCENE.camera)
    with pytest.raises(StirError, match=f"the plug-in stub_plugin:Plugin failed.*{re.escape(message)}"):
        run_tracker(tracker, frames[:2], QUERIES)


def test_plugin_module_may_have_name_of_external_tracker(install_plugin, frames):
    name = install_plugin(make_scripted_plugin((QUERIES + 1, [1, 1]), is_stereo=False), "litetracker")
    assert run_tracker(Tracker(name), frames[:2], QUERIES)[-1].pixels == pytest.approx(QUERIES + 1)


def test_positions_from_mono_plugin_are_rejected(install_plugin, frames):
    with pytest.raises(StirError, match="uses_stereo = True"):
        run_tracker(Tracker(install_plugin(make_scripted_plugin(RESULT, is_stereo=False))), frames[:2], QUERIES)


@pytest.fixture
def documented_plugin(tmp_path):
    manual = (Path(__file__).parents[1] / "docs" / "baselines.md").read_text()
    path = tmp_path / "mine.py"
    path.write_text("\n".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)[:2]))
    return f"{path}:StereoLucasKanade"


def test_documented_stereo_plugin_measures_depth(documented_plugin, frames):
    tracks = run_tracker(Tracker(documented_plugin, camera=SCENE.camera), frames, QUERIES)[-1]
    assert list(tracks.states_3d) == ["measured"] * 2
    assert tracks.positions == pytest.approx(SCENE.truth(SCENE.spots(QUERIES), frames[-1].stamp).positions, abs=0.003)
    assert np.isfinite(tracks.covariances).all()


def test_documented_stereo_plugin_runs_without_calibration(documented_plugin, frames):
    tracks = run_tracker(Tracker(documented_plugin), frames, QUERIES)[-1]
    assert tracks.pixels == pytest.approx(SCENE.truth(SCENE.spots(QUERIES), frames[-1].stamp).pixels, abs=1)
