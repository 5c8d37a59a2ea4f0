"""The manual's tables and examples agree with the code."""

import re
import subprocess
import sys
from pathlib import Path

import yaml

from stir_tracking import settings
from stir_tracking.motion import settings as motion
from stir_tracking.ros.camera.settings import VideoCameraSettings

ROOT = Path(__file__).parents[1]
GROUPS = {
    "Tracker: Python, the commands and the `tracker` node": settings.TrackerSettings,
    "Input: `stir track` and the `tracker` node": settings.InputSettings,
    "The `tracker` node": settings.TrackerNodeSettings,
    "Evaluation: `stir evaluate` and the `evaluator` node": settings.EvaluationSettings,
    "The `evaluator` node": settings.EvaluatorNodeSettings,
    "`stir forecast` and the `predictor` node": settings.ForecastSettings,
    "`Predictor` and the `predictor` node": motion.PredictorSettings,
    "The `predictor` node": motion.PredictorNodeSettings,
    "`Scanner` and the `scan_target` node": motion.ScanSettings,
    "The `follower` node": motion.FollowerSettings,
    "The `dvrk_frame` node": motion.DvrkFrameSettings,
    "The `video_camera` node, with the input settings": VideoCameraSettings,
    "The simulation's nodes": motion.SimulationSettings,
}


def format_settings_tables():
    text = ""
    for title, group in GROUPS.items():
        text += f"### {title}\n\n| name | default | allowed | meaning |\n|---|---|---|---|\n"
        for name, setting in group.definitions():
            default = str(setting.default).lower() if isinstance(setting.default, bool) else setting.default
            marker = "*" if setting.is_dynamic else ""
            text += f"| `{name}`{marker} | {default} | {setting.allowed_values} | {setting.description} |\n"
        text += "\n"
    return text


def run_first_example(page):
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1], namespace)
    return namespace


def test_reference_lists_every_setting():
    tables = format_settings_tables()
    assert tables in (ROOT / "docs" / "reference.md").read_text(), f"paste this:\n{tables}"


def test_parameter_file_contains_the_defaults():
    groups = list(GROUPS.values())[:3]
    defaults = {name: setting.default for group in groups for name, setting in group.definitions()}
    assert yaml.safe_load((ROOT / "config" / "tracker.yaml").read_text())["/**/tracker"]["ros__parameters"] == defaults


def test_readme_example_runs():
    assert list(run_first_example("README.md")["tracks"].states_3d) == ["measured"] * 2


def test_scanning_example_runs():
    assert 0.06 < run_first_example("docs/scanning.md")["step"].target.position[2] < 0.07


def test_command_line_imports_no_heavy_library_at_start():
    code = "import sys, stir_tracking.cli.main; print({'numpy', 'cv2', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
