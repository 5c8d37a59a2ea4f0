"""The tracking loop: invalid recordings, timestamps of the backward pass, and its use by the evaluator."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import add_sensor_noise, read_json, run_cli

from stir_tracking import Frame, Tracker
from stir_tracking.errors import DiscontinuityError
from stir_tracking.outputs.bag_writer import open_bag_writer
from stir_tracking.pipeline.sequence_runner import SequenceRunner
from stir_tracking.sources.queries import Query

IMAGE = np.random.default_rng(0).integers(40, 200, (16, 20, 3), np.uint8).repeat(4, 0).repeat(4, 1)
FRAMES = [Frame(add_sensor_noise(IMAGE, number), stamp=number / 25, number=number) for number in range(4)]


def make_runner():
    return SequenceRunner(Tracker("control"), [Query(20, 20, 3, "")])


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"stamp": 0.0}, "time went back by 0.04 s at frame 2"), ({"left": IMAGE[:32]}, "80x64 to 80x32 at frame 2")],
)
def test_discontinuity_raises_after_the_frames_before_it(changes, message):
    numbers = []
    with pytest.raises(DiscontinuityError, match=message):
        numbers.extend(step.number for step in make_runner().run_passes([*FRAMES[:2], replace(FRAMES[2], **changes)]))
    assert numbers == [0, 1]


def test_backward_pass_reports_the_later_frame_of_a_discontinuity():
    frames = [*FRAMES[:2], *(replace(frame, left=IMAGE[:32]) for frame in FRAMES[2:])]
    with pytest.raises(DiscontinuityError, match="at frame 2"):
        list(make_runner().run_passes(frames, reversed(frames)))


def test_backward_pass_reports_real_measurement_times():
    steps = make_runner().run_passes(FRAMES, reversed(FRAMES))
    assert [step.tracks.last_measured[0] for step in steps] == pytest.approx([0, 0.04, 0.08, 0.12])


def test_evaluator_attributes_a_discontinuity_to_the_clip(tmp_path):
    with open_bag_writer(tmp_path / "bag", "mcap") as bag:
        for frame in FRAMES:
            bag.write_image("/camera/image_raw", frame.left[: 64 if frame.number < 2 else 32], 5 + frame.stamp)
    result = run_cli("evaluate", tmp_path / "bag", "--tracker", "control", "--out", tmp_path / "out")
    assert "80x64 to 80x32 at frame 2" in result.err
    assert read_json(tmp_path / "out" / "results.json")["trackers"]["control"]["dropped"] == 0
