"""The server of `stir view`, tested through the HTTP requests that its page sends."""

import json
import shlex
import shutil
import socket
import threading
import time
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from helpers import assert_cli_error, read_json, run_cli, write_images, write_ros_yaml, write_video
from werkzeug.test import Client

from stir_tracking.errors import StirError
from stir_tracking.outputs.bag_writer import open_bag_writer
from stir_tracking.outputs.video import open_h264_writer
from stir_tracking.settings import InputSettings, TrackerSettings
from stir_tracking.sources.source import SourceConfig
from stir_tracking.sources.synthetic import SyntheticScene
from stir_tracking.tracking.tracker import Tracker
from stir_tracking.view.application import ViewApplication
from stir_tracking.view.messages import format_page_message
from stir_tracking.view.routes import create_flask_app
from stir_tracking.view.server import AccessControlMiddleware

IMAGE_SIZE = (320, 256)
SQUARE = [[100, 80], [200, 80], [200, 170], [100, 170]]
MOVED_LABEL = {"at": [30, 31], "how": "moved"}
HIDDEN_LABEL = {"at": None, "how": "hidden"}
TIMEOUT_SECONDS = 60


class ViewClient:
    """Sends the page's requests to an application, without a socket."""

    def __init__(self, application):
        self.application = application
        self.middleware = AccessControlMiddleware(create_flask_app(application))
        self.http = Client(self.middleware)

    @property
    def directory(self):
        return self.application.workspace.directory

    def send_request(self, path, method="GET", **options):
        return self.http.open(f"/{self.middleware.token}/{path}", method=method, buffered=True, **options)

    def send_workspace_request(self, path, method="GET", **options):
        """`path` is relative to the open recording."""
        return self.send_request(f"recordings/{self.application.workspace.key}/{path}", method, **options)

    def get(self, path, **options):
        return self.send_workspace_request(path, **options)

    def get_workspace_status(self):
        return self.get("work").json["saved"]

    def get_image(self, number):
        return cv2.imdecode(np.frombuffer(self.get(f"frames/{number}.jpg").data, np.uint8), cv2.IMREAD_COLOR)

    def edit_annotations(self, **changes):
        current = self.get("work").json
        revision = current["revision"]
        body = {"work": current["work"] | changes, "revision": revision + "+", "follows": [revision]}
        return self.send_workspace_request("work", "PUT", json=body)

    def start_task(self, task_type):
        return self.send_workspace_request("task", "POST", json={"kind": task_type})

    def cancel_task(self):
        return self.send_workspace_request("task", "DELETE")

    def wait_for_task(self):
        self.application.workspace.task.join()
        return self.get("task").json

    def run_task(self, task_type):
        """Return the task's final status."""
        assert self.start_task(task_type).status_code == 200
        return self.wait_for_task()

    def run_tracking(self):
        return self.run_task("track")

    def draw_figures(self):
        return self.run_task("figures")

    def save_clips(self):
        return self.run_task("clip")


def create_grey_image(index, size=(64, 48)):
    return np.full((*size[::-1], 3), 30 + 2 * index, np.uint8)


def create_point(name, frame=0, pixel=(20, 20), point_id=None):
    return {"id": point_id or name, "name": name, "frame": frame, "at": pixel}


def create_region(name="r", frame=0, corners=SQUARE):
    return {"id": "r", "name": name, "frame": frame, "corners": corners}


def write_bag(directory, images):
    with open_bag_writer(directory, "sqlite3") as bag:
        for number, image in enumerate(images):
            bag.write_image("/left/image_raw", image, 1000 + number / 25)
    return directory


def write_h264(path, images):
    with open_h264_writer(path.with_suffix(".mp4"), 25, quality=1) as append_frame:
        for number, image in enumerate(images):
            append_frame(image, number / 25)
    return path.with_suffix(".mp4")


def run_displayed_command(workspace_status, output_directory):
    result = run_cli(*shlex.split(workspace_status["command"])[1:], "--out", output_directory)
    assert result.status == 0, result.err


@pytest.fixture
def open_client(tmp_path):
    """A function that opens a path or a `SourceConfig`."""
    with ExitStack() as stack:

        def open_source(source):
            source = source if isinstance(source, SourceConfig) else SourceConfig(source)
            return ViewClient(
                stack.enter_context(closing(ViewApplication(source, TrackerSettings("control"), tmp_path / "out")))
            )

        yield open_source


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    images = [create_grey_image(index, IMAGE_SIZE) for index in range(8)]
    return write_video(tmp_path_factory.mktemp("video") / "video.avi", images)


@pytest.fixture
def client(open_client, video):
    return open_client(video)


@pytest.fixture
def tracked_client(client):
    client.edit_annotations(points=[create_point("a")])
    assert client.run_tracking()["state"] == "done"
    return client


# Access control


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [
        ({"Host": "127.0.0.1:8750", "Origin": "http://127.0.0.1:8750", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Host": "localhost:9000", "Origin": "http://localhost:9000"}, 200),  # an SSH tunnel
        ({"Host": "[::1]:9000"}, 200),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 200),  # a navigation
        ({"Host": "site.example:8750"}, 403),
        ({"Host": "localhost.site.example"}, 403),
        ({"Origin": "http://site.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "localhost:8750", "Origin": "http://localhost:8888"}, 403),
        ({"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "image"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "iframe"}, 403),
    ],
)
def test_only_same_origin_requests_on_loopback_are_accepted(client, headers, expected_status):
    assert client.get("frames/0.jpg", headers=headers).status_code == expected_status


@pytest.mark.parametrize("request_headers", [{}, {"Origin": "http://site.example"}], ids=["accepted", "rejected"])
def test_response_has_security_headers(client, request_headers):
    headers = client.get("frames/0.jpg", headers=request_headers).headers
    assert "default-src 'self'" in headers["Content-Security-Policy"]
    assert "Access-Control-Allow-Origin" not in headers


def test_request_without_the_token_is_rejected(client):
    token = client.middleware.token
    for path in ("/", "/static/main.js", "/recordings", "/é/", f"/{token[:-1]}/recordings"):
        response = client.http.get(path)
        assert response.status_code == 403
        assert token not in response.text


def test_one_time_token_redirects_once(client):
    one_time_token = client.middleware.create_one_time_token()
    assert client.http.get(f"/{one_time_token}").location == f"/{client.middleware.token}/"
    assert client.http.get(f"/{one_time_token}").status_code == 403


def test_only_listed_downloads_are_served(tracked_client, tmp_path):
    (tmp_path / "private.txt").write_text("private")
    (tracked_client.directory / "run" / "regions.csv").symlink_to(tmp_path / "private.txt")
    assert tracked_client.get("files/run/tracks.csv").status_code == 200
    for name in ("../../private.txt", "..%2f..%2fprivate.txt", "run/regions.csv", "work.json"):
        assert tracked_client.get(f"files/{name}").status_code == 404


def test_files_outside_the_static_directory_are_not_served(client):
    assert client.send_request("static/../routes.py").status_code == 404


def test_server_for_one_recording_opens_no_other(client):
    assert client.send_request("shelf").status_code == 404
    assert client.send_request("recordings", "POST", json={"input": "0"}).status_code == 404


def test_invalid_arguments_are_reported_in_one_line(video, tmp_path):
    output_arguments = ("--out", tmp_path / "out")
    assert_cli_error(run_cli("view", tmp_path / "absent.mp4", *output_arguments), "absent.mp4")
    assert_cli_error(run_cli("view", Path(__file__), *output_arguments), Path(__file__).name, "video")
    assert_cli_error(run_cli("view", video, "--port", "70000", *output_arguments), "not a port")


def test_port_in_use_is_reported(video, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        result = run_cli("view", video, "--port", listener.getsockname()[1], "--out", tmp_path)
    assert_cli_error(result, "choose another --port")


# File listing


@pytest.fixture
def listing_client(open_client, video, tmp_path):
    root = tmp_path / "recordings"
    for name in ("day 1/frames", ".hidden", "linked"):
        write_images(root / name, [create_grey_image(0), create_grey_image(1)])
    write_video(root / "b.avi", [create_grey_image(5)])
    (root / "calib.json").write_text('{"leftcameramat": []}')
    (root / "day 1" / "labels.json").write_text('{"0": [{"at": [1, 2], "how": "chosen"}]}')
    (root / "external.avi").symlink_to(video)
    (root / "parent").symlink_to(tmp_path)
    (root / "linked" / "2.png").symlink_to(write_images(tmp_path / "other", [create_grey_image(2)]) / "0.png")
    client = open_client(root)
    client.send_request("shelf")
    return client


def test_directory_of_recordings_opens_none_initially(listing_client):
    assert listing_client.send_request("recordings").json == {"recording": None, "has_shelf": True}


def test_listing_excludes_hidden_files_and_external_symlinks(listing_client):
    assert listing_client.send_request("shelf").json["recordings"] == ["b.avi", "day 1/frames"]


def test_listing_excludes_json_files_that_are_not_calibrations(listing_client):
    assert listing_client.send_request("shelf").json["calibrations"] == ["calib.json"]


def test_recording_is_opened_by_index(listing_client):
    for index, expected_title in enumerate(["recordings/b.avi", "day 1/frames"]):
        listing_client.send_request("recordings", "POST", json={"input": str(index)})
        assert listing_client.send_request("recordings").json["recording"]["title"] == expected_title


def test_form_without_a_valid_index_is_rejected(listing_client, video):
    for form in ({"input": str(video)}, {"input": "2"}, {"input": "-1"}, {"input": ["0"]}, {}):
        assert listing_client.send_request("recordings", "POST", json=form).status_code == 400


def test_library_error_names_the_control(listing_client):
    message = listing_client.send_request("recordings", "POST", json={"input": "0", "calibration": "0"}).text
    assert "“Right view”" in message
    assert "--" not in message


def test_page_message_names_settings():
    assert format_page_message("set `offset` or `slop`") == "set the offset setting or the slop setting"


def test_page_message_preserves_paths_and_commands():
    message = "run `ros2 bag reindex` or curl --create-dirs on /data/a --start.mp4 and /data/b--end"
    assert format_page_message(message) == message


# Frames


@pytest.mark.parametrize("write_recording", [write_h264, write_images, write_bag])
def test_frames_are_served_in_any_order(open_client, tmp_path, write_recording):
    client = open_client(write_recording(tmp_path / "input", [create_grey_image(2 * index) for index in range(50)]))
    metadata = client.send_request("recordings").json["recording"]
    assert metadata["numbers"] == list(range(50))
    assert metadata["seconds"][-1] == 1.96
    for number in (49, 3, 30, 29, 31, 0):
        assert client.get_image(number).mean() == pytest.approx(30 + 4 * number, abs=1.9)
    assert client.get("frames/50.jpg").status_code == 404


def test_frames_between_keyframes_are_prefetched_while_idle(open_client, tmp_path):
    client = open_client(write_h264(tmp_path / "input", map(create_grey_image, range(100))))
    deadline = time.monotonic() + TIMEOUT_SECONDS
    client.get_image(0)
    while client.get("frames/99/near").json["frame"] != 99 and time.monotonic() < deadline:
        time.sleep(1)  # each request suspends prefetching
    assert [client.get(f"frames/{number}/near").json["frame"] for number in (7, 60, 99)] == [7, 60, 99]


# Annotations


@pytest.mark.parametrize(
    "region",
    [
        *map(create_region, ["../up", "", "a\nb", "\ud800"]),
        create_region(corners=[SQUARE[index] for index in (0, 2, 1, 3)]),
    ],
    ids=["slash", "empty name", "newline", "surrogate", "self-intersection"],
)
def test_invalid_items_are_saved_and_reported_but_not_tracked(client, region):
    duplicate_points = [create_point("a", point_id="p"), create_point("a", point_id="q")]
    status = client.edit_annotations(regions=[region], points=duplicate_points).json
    assert sorted(status["problems"]) == ["p", "q", "r"]
    assert status["files"] == []
    assert client.get("work").json["work"]["regions"] == [region]
    assert client.run_tracking()["state"] == "failed"


def test_distance_names_that_resemble_flags_are_reported(client):
    points = [create_point("-a", point_id="p"), create_point("b"), create_point("-c")]
    distances = [{"id": "d", "name": "-gap", "ends": ["p", "b"]}]
    assert sorted(client.edit_annotations(points=points, distances=distances).json["problems"]) == ["d", "p"]


@pytest.mark.parametrize(
    "changes",
    [
        {"points": [create_point("a", frame=8)]},
        {"points": [create_point("a", pixel=(320, 5))]},
        {"points": [create_point("a", pixel=(float("nan"), 5))]},
        {"points": [create_point("a"), create_point("a")]},
        {"points": 3},
        {"labels": {"unknown": {}}},
        {"labels": {"a": {"1": {"at": [1, 1], "how": "tracker"}}}},
        {"distances": [{"id": "d", "ends": ["a", "b"]}]},
        {"draft": {"frame": 0, "corners": [1]}},
        {"label_rate": 0},
    ],
)
def test_malformed_annotations_are_rejected_and_not_stored(client, changes):
    client.edit_annotations(points=[create_point("a")])
    expected_text = (client.directory / "work.json").read_text()
    response = client.edit_annotations(**changes)
    assert response.status_code == 400
    assert response.mimetype == "text/plain"
    assert len(response.text.splitlines()) == 1
    assert (client.directory / "work.json").read_text() == expected_text


def test_workspace_is_locked_against_a_second_server(client, open_client, video):
    with pytest.raises(StirError, match="another"):
        open_client(video)


def test_corrupt_annotation_file_is_not_overwritten(client, open_client, video):
    path = client.directory / "work.json"
    client.application.close()
    path.write_text(json.dumps({"work": {}}))
    with pytest.raises(StirError, match="move it away"):
        open_client(video)
    assert read_json(path) == {"work": {}}


@pytest.mark.parametrize("write_recording", [write_video, write_images])
def test_workspace_is_found_after_a_move_but_not_for_a_copy_or_a_replacement(open_client, tmp_path, write_recording):
    def count_points(path):
        client = open_client(path)
        point_count = len(client.get("work").json["work"]["points"])
        client.application.close()
        return point_count

    images = [create_grey_image(index) for index in range(8)]
    original_path = write_recording(tmp_path / "original.avi", images)
    client = open_client(original_path)
    client.edit_annotations(points=[create_point("a")])
    client.application.close()
    assert count_points(write_recording(tmp_path / "copy.avi", images)) == 0
    moved_path = original_path.rename(tmp_path / "moved.avi")
    assert count_points(moved_path) == 1
    if moved_path.is_dir():
        (moved_path / "4.png").unlink()
        assert count_points(moved_path) == 1
    final_path = moved_path.rename(tmp_path / "moved again.avi")
    assert count_points(write_recording(moved_path, [image + 40 for image in images])) == 0
    assert count_points(final_path) == 1


def test_externally_edited_files_are_backed_up_and_reported(tracked_client):
    directory = tracked_client.directory
    for name in ("points.csv", "run/tracks.csv"):
        (directory / name).write_text("edited")
    tracked_client.edit_annotations(points=[create_point("b")])
    assert tracked_client.run_tracking()["state"] == "done"
    backup_paths = list(directory.glob("**/stir-backup/*/*.csv"))
    assert {path.name: path.read_text() for path in backup_paths} == {"points.csv": "edited", "tracks.csv": "edited"}
    messages = " ".join(tracked_client.get_workspace_status()["notes"])
    for path in backup_paths:
        assert str(path.parent.relative_to(directory)) in messages


# Tracking


@pytest.fixture(scope="module")
def stereo_run(tmp_path_factory):
    """A 3D run of tether, with names that need quoting in a shell and in a CSV file."""
    directory = tmp_path_factory.mktemp("stereo")
    scene = SyntheticScene(IMAGE_SIZE, seed=4, instrument=False)
    images = [np.hstack([frame.left, frame.right]) for frame in scene.frames(6)]
    source = SourceConfig(
        write_video(directory / "it's stereo.avi", images),
        calibration=tuple(write_ros_yaml(directory, scene.camera)),
        settings=InputSettings(side_by_side=True),
    )
    points = [
        create_point(name, 2 + index, (60.25 + 70 * index, 100.1), f"p{index}")
        for index, name in enumerate(["+1-1", '<b>"é", x', "0"])
    ]
    with closing(ViewApplication(source, TrackerSettings("tether"), directory / "out")) as application:
        client = ViewClient(application)
        client.edit_annotations(
            points=points,
            regions=[create_region("=a b.1", frame=3)],
            distances=[{"id": "d", "ends": ["p1", "p2"]}, {"id": "e", "ends": ["p0", "p1"]}],
            start=1,
            end=4,
            backward=True,
        )
        assert client.run_tracking()["text"].startswith("Tracked 4 frames in 3D")
        result = client.get("outcome").json["result"]
        yield SimpleNamespace(
            client=client, plots=result["quantities"], keys=[item["key"] for item in result["chosen"]]
        )


def test_displayed_command_reproduces_the_tables(stereo_run, tmp_path):
    run_displayed_command(stereo_run.client.get_workspace_status(), tmp_path)
    for name in ("tracks.csv", "regions.csv", "distances.csv"):
        assert stereo_run.client.get(f"files/run/{name}").data == (tmp_path / name).read_bytes()


def test_every_tracked_item_has_a_curve(stereo_run):
    assert {key for plot in stereo_run.plots for key in plot["keys"]} == set(stereo_run.keys)


def test_plot_titles_are_unique(stereo_run):
    assert len({plot["title"] for plot in stereo_run.plots}) == len(stereo_run.plots)


def test_tracks_on_the_query_frame_match_the_queries(stereo_run):
    tracks = stereo_run.client.get("result/frames/0-49").json["3"]
    assert tracks[stereo_run.keys[1]]["at"] == [130.25, 100.1]
    assert tracks[stereo_run.keys[3]]["status"] == "measured"


def test_depth_curve_matches_the_tracks(stereo_run):
    key = stereo_run.keys[1]
    plot_index = [plot["title"] for plot in stereo_run.plots].index("Depth (mm)")
    [curve] = stereo_run.client.get(f"result/curves/{plot_index}", query_string={"key": key}).json
    depth = stereo_run.client.get("result/frames/3-3").json["3"][key]["depth"]
    assert curve["values"][curve["frames"].index(3)] == pytest.approx(1000 * depth, abs=0.01)


def test_displayed_command_reproduces_a_run_without_points(client, tmp_path):
    status = client.edit_annotations(regions=[create_region()]).json
    assert client.run_tracking()["state"] == "done"
    run_displayed_command(status, tmp_path / "command")
    assert client.get("files/run/tracks.csv").data == (tmp_path / "command" / "tracks.csv").read_bytes()
    assert client.get("result/frames/0-0").json["0"].keys() == {"regions/r"}


def test_figures_are_served_until_the_next_run(client):
    client.edit_annotations(regions=[create_region()], end=3)
    client.run_tracking()
    assert client.draw_figures()["state"] == "done"
    assert client.get("files/run/plots/area.png").data.startswith(b"\x89PNG")
    client.edit_annotations(end=2)
    client.run_tracking()
    assert not [name for name in client.get_workspace_status()["files"] if "plots" in name]


def test_label_rate_does_not_make_the_result_outdated(tracked_client):
    assert not tracked_client.edit_annotations(label_rate=5).json["is_outdated"]


def test_range_change_makes_the_result_outdated_until_the_next_run(tracked_client):
    assert tracked_client.edit_annotations(end=3).json["is_outdated"]
    tracked_client.run_tracking()
    assert not tracked_client.get_workspace_status()["is_outdated"]


def test_calibration_change_makes_the_result_outdated(open_client, video, tmp_path):
    calibration = tuple(write_ros_yaml(tmp_path, SyntheticScene(IMAGE_SIZE, seed=4).camera))
    client = open_client(SourceConfig(video, shutil.copyfile(video, tmp_path / "right.avi"), calibration))
    client.edit_annotations(points=[create_point("a")])
    assert client.run_tracking()["state"] == "done"
    assert not client.get_workspace_status()["is_outdated"]
    calibration[1].write_text(calibration[1].read_text().replace("- -", "- -2"))
    assert client.get_workspace_status()["is_outdated"]


def test_result_range_starts_at_the_query_frame(client):
    client.edit_annotations(points=[create_point("a", frame=2)])
    client.run_tracking()
    assert client.get("outcome").json["result"].items() >= {"first": 2, "last": 7}.items()


def test_request_for_a_replaced_result_is_rejected(tracked_client):
    revision = tracked_client.get("outcome").json["result"]["revision"]
    tracked_client.run_tracking()
    assert tracked_client.get("result/frames/0-7", query_string={"revision": revision}).status_code == 412


@pytest.fixture
def resume_event(tracked_client, monkeypatch):
    """Starts a second run of `tracked_client`, which blocks on frame 4 until this event is set."""
    update_tracker = Tracker.update
    blocked_event = threading.Event()
    resume_event = threading.Event()

    def block_and_update(tracker, frame, *arguments, **options):
        if frame.number == 4:
            blocked_event.set()
            resume_event.wait(TIMEOUT_SECONDS)
        return update_tracker(tracker, frame, *arguments, **options)

    monkeypatch.setattr(Tracker, "update", block_and_update)
    tracked_client.edit_annotations(points=[create_point("b", pixel=(50, 50))])
    tracked_client.start_task("track")
    assert blocked_event.wait(TIMEOUT_SECONDS)
    yield resume_event
    resume_event.set()


def test_running_task_reports_progress(tracked_client, resume_event):
    assert tracked_client.get("task").json.items() >= {"state": "running", "done": 4, "total": 8}.items()


def test_concurrent_task_is_rejected(tracked_client, resume_event):
    assert tracked_client.start_task("track").status_code == 400


def test_cancelled_run_preserves_the_previous_run(tracked_client, resume_event):
    previous_table = tracked_client.get("files/run/tracks.csv")
    assert previous_table.status_code == 200
    tracked_client.cancel_task()
    resume_event.set()
    assert tracked_client.wait_for_task()["state"] == "cancelled"
    assert not list(tracked_client.directory.rglob("*partial*"))
    assert tracked_client.get("files/run/tracks.csv").data == previous_table.data


# Labelled clips


@pytest.fixture
def clip_directory(open_client, tmp_path):
    """The first of two clips, saved from an image sequence that has an odd size and no frame 4."""
    images = [create_grey_image(10 * index, (65, 49)) for index in range(10)]
    image_directory = write_images(tmp_path / "frames", images)
    (image_directory / "4.png").unlink()
    client = open_client(image_directory)
    client.edit_annotations(
        points=[create_point("a", 2), create_point("b", 2), create_point("c", 5), create_point("unlabelled", 2)],
        labels={"a": {"3": MOVED_LABEL, "6": MOVED_LABEL}, "b": {"6": HIDDEN_LABEL}, "c": {"9": MOVED_LABEL}},
    )
    assert client.save_clips()["text"].startswith("Saved 4 labels in 2 clips")
    return min(client.directory.glob("clips/*/labels.json")).parent


def test_clip_labels_are_indexed_from_the_query_frame_without_gaps(clip_directory):
    assert read_json(clip_directory / "labels.json") == {
        "0": [{"at": [20, 20], "how": "chosen"}] * 2,
        "1": [MOVED_LABEL, {"how": "unchecked"}],
        "3": [MOVED_LABEL, HIDDEN_LABEL],
    }


def test_clip_video_spans_the_query_frame_to_the_last_label(clip_directory):
    intensities = [frame.left.mean() for frame in SourceConfig(clip_directory / "video.mp4").open().frames()]
    assert intensities == pytest.approx([70, 90, 130, 150], abs=3)


def test_saved_clips_can_be_evaluated(clip_directory, tmp_path):
    assert run_cli("evaluate", clip_directory.parent, "--tracker", "control", "--out", tmp_path / "scores").status == 0
    results = read_json(tmp_path / "scores" / "results.json")
    assert results["failures"] == []
    assert results["trackers"]["control"]["occlusion_accuracy"] == 75


def test_saving_clips_without_labels_fails(client):
    assert client.save_clips()["text"].startswith("there are no labels yet")


def test_clip_of_a_removed_point_is_backed_up(client):
    all_points = [create_point("a"), create_point("b", 2)]
    client.edit_annotations(points=all_points, labels={"a": {"3": MOVED_LABEL}, "b": {"3": MOVED_LABEL}})
    client.save_clips()
    for point_count in (1, 0):
        removed_points = all_points[point_count:]
        status = client.edit_annotations(points=all_points[:point_count], removed_points=removed_points).json
        assert status["are_clips_outdated"]
        assert "stir-backup" in client.save_clips()["text"]
        assert not client.get_workspace_status()["are_clips_outdated"]
        assert len(list(client.directory.glob("clips/*/labels.json"))) == point_count
        assert len(list(client.directory.glob("stir-backup/*/clips/*/labels.json"))) == len(removed_points)
