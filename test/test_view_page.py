"""`stir view` in a real browser."""

import shutil
import socket
import socketserver
import threading
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import parse_columns, read_csv, read_json, write_images, write_ros_yaml, write_video
from view_browsers import IS_BROWSER_MISSING, TIMEOUT_SECONDS, launch_browser, wait_until
from view_harness import (
    get_bounds,
    go_to_frame,
    serve_in_subprocess,
    serve_in_thread,
    to_screen_position,
    wait_for_frame,
    wait_for_task,
)

from stir_tracking.errors import StirError
from stir_tracking.sources.source import SourceConfig
from stir_tracking.sources.synthetic import SyntheticScene
from stir_tracking.tracking.tracker import Tracker
from stir_tracking.view.annotations import create_empty_document

pytestmark = pytest.mark.skipif(IS_BROWSER_MISSING, reason="chromium is not installed")
IMAGE_SIZE = (320, 256)
HTML_NAME = "<img src=x onerror=alert(1)>"
PIXELS = [[60, 60], [160, 128], [250, 200]]
NAME_INPUTS = "#list input"
NO_OPEN_DIALOG = "body:not(:has(dialog[open]))"
SELECT_OPTIONS_SCRIPT = """(textByName) => {
    for (const [name, text] of Object.entries(textByName)) {
        [...document.querySelector(`[name=${name}]`).options].find((option) => option.text === text).selected = true;
    }
}"""
# Returns the screen position of the centroid of the canvas's bright pixels.
FIND_BRIGHT_CENTROID_SCRIPT = """() => {
    const canvas = document.querySelector("#image");
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    let sumX = 0;
    let sumY = 0;
    let count = 0;
    for (let index = 0; index < data.length / 4; index++) {
        if (data[4 * index] < 128) continue;
        sumX += index % canvas.width;
        sumY += Math.floor(index / canvas.width);
        count += 1;
    }
    const bounds = canvas.getBoundingClientRect();
    return [bounds.x + sumX / count + 0.5, bounds.y + sumY / count + 0.5];
}"""
FIND_CLIPPED_ELEMENTS_SCRIPT = """() =>
    [...document.querySelectorAll("html, #viewer, .bar, #hint, #plot, #legend *, aside")]
        .filter((element) => element.scrollWidth > element.clientWidth + 1
            || (!element.matches("aside") && element.scrollHeight > element.clientHeight + 1))
        .map((element) => element.outerHTML.slice(0, 40))"""


@pytest.fixture(scope="module")
def shared_window():
    with launch_browser() as window:
        yield window


@pytest.fixture
def page(shared_window):
    """Each test's server has its own port and recording, and so its own browser storage."""
    yield shared_window
    assert not shared_window.pop_errors()


@pytest.fixture
def second_page(page):
    window = page.open_window()
    yield window
    errors = window.pop_errors()
    window.close()
    assert not errors


@pytest.fixture(scope="module")
def recordings_directory(tmp_path_factory):
    """A calibrated stereo pair of 16 frames. The left video's name is HTML."""
    directory = tmp_path_factory.mktemp("recordings")
    scene = SyntheticScene(IMAGE_SIZE, seed=4, instrument=False)
    frames = list(scene.frames(16))
    write_video(directory / f"{HTML_NAME}.avi", [frame.left for frame in frames])
    write_video(directory / "right.avi", [frame.right for frame in frames])
    write_ros_yaml(directory, scene.camera)
    return directory


@pytest.fixture
def open_page(page, recordings_directory, tmp_path):
    """A function that opens a 2D video of 16 frames, with `pixels` as the tracked points P1, P2, ... of frame 0."""
    with ExitStack() as stack:

        def open_recording(pixels=(), source=None, tracker="control", **annotations):
            source = source or SourceConfig(shutil.copyfile(recordings_directory / "right.avi", tmp_path / "video.avi"))
            server = stack.enter_context(serve_in_thread(source, tmp_path, tracker))
            points = [
                {"id": f"point-{number}", "name": f"P{number}", "frame": 0, "at": pixel}
                for number, pixel in enumerate(pixels, 1)
            ]
            server.workspace.store.save_document(create_empty_document() | annotations | {"points": points}, "0", [""])
            if points:
                server.workspace.start_task("track").join()
            page.open_url(server.url)
            if points:
                page.wait_for_text("#task-text", "Tracked 16 frames")
            wait_for_frame(page, 0)
            return server

        yield open_recording


def click_pixels(page, *pixels):
    for pixel in pixels:
        page.click_at(to_screen_position(page, IMAGE_SIZE, pixel))


def drag_pixel(page, start, end):
    page.drag(to_screen_position(page, IMAGE_SIZE, start), to_screen_position(page, IMAGE_SIZE, end))


def click_command(page, name, click_count=1):
    page.click(f"[data-command={name}]", click_count=click_count)


def run_task(page, command_name):
    click_command(page, command_name)
    return wait_for_task(page)


def start_labelling(page, frame=5):
    """Go to `frame`, activate the Label tool and select the first point."""
    go_to_frame(page, frame)
    page.press_keys("Escape l")


def read_annotations(page, output_directory):
    wait_until(lambda: page.get_text("#saving") == "Saved")
    return read_json(next(output_directory.glob("*/work.json")))["work"]


def read_labels(page, output_directory, field="how"):
    """Return `field` of each saved label, by point name and frame."""
    annotations = read_annotations(page, output_directory)
    return {
        (point["name"], int(frame)): label[field]
        for point in annotations["points"]
        for frame, label in annotations["labels"].get(point["id"], {}).items()
    }


def close_confirmation(page, should_accept):
    page.click("#confirmation [value=accept]" if should_accept else "#confirmation [autofocus]")
    page.wait_for_element(NO_OPEN_DIALOG)


def get_value(page, selector):
    [value] = page.get_properties(selector, "value")
    return value


def get_names(page):
    return page.get_properties(NAME_INPUTS, "value")


def get_selected_name(page):
    return get_value(page, "#list [aria-current=true] input")


def get_statuses(page):
    return [text.split(",")[0] for text in page.get_properties("#list .status")]


@contextmanager
def open_tunnel():
    """Forward a local port to the tunnel's `target_port`, as `ssh -L` does."""

    def copy_stream(source, sink):
        with suppress(OSError):
            while block := source.recv(1 << 16):
                sink.sendall(block)
            sink.shutdown(socket.SHUT_WR)

    def forward_connection(client, *_):
        with suppress(OSError), socket.create_connection(("127.0.0.1", tunnel.target_port)) as upstream:
            threading.Thread(target=copy_stream, args=(client, upstream), daemon=True).start()
            copy_stream(upstream, client)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), forward_connection) as tunnel:
        tunnel.daemon_threads = True
        threading.Thread(target=tunnel.serve_forever, args=[0.01], daemon=True).start()
        yield tunnel
        tunnel.shutdown()


# Tracking


@pytest.fixture(scope="module")
def stereo_session(shared_window, recordings_directory, tmp_path_factory):
    """Opens, annotates, tracks and plays a stereo video with the mouse, and returns what the page then shows."""
    page = shared_window
    with serve_in_thread(SourceConfig(recordings_directory), tmp_path_factory.mktemp("out"), "tether") as server:
        page.open_url(server.url)
        page.click("#open-form summary")
        videos = {"input": f"{HTML_NAME}.avi", "right": "right.avi"}
        page.evaluate(SELECT_OPTIONS_SCRIPT, videos | {"calibration": "left.yaml", "right_calibration": "right.yaml"})
        page.click("#open-form button")
        wait_for_frame(page, 0)

        go_to_frame(page, 10)
        click_pixels(page, (60, 60), (250, 200), (30, 30))
        click_command(page, "undo")
        drag_pixel(page, (60, 60), (70, 80))
        page.fill_input(NAME_INPUTS, HTML_NAME)
        click_command(page, "region")
        click_pixels(page, (110, 80), (210, 80), (210, 170), (110, 170), (110, 80))
        click_command(page, "distance")
        click_pixels(page, (70, 80), (250, 200))
        assert run_task(page, "track").startswith("Tracked 6 frames in 3D")

        click_command(page, "play")
        wait_for_frame(page, 15)
        page.wait_for_text("#play", "Play")
        page.wait_for_text("#legend", f"{HTML_NAME} to P2")
        session = SimpleNamespace(
            title=page.get_text("#title"),
            metadata=page.get_text("#metadata"),
            statuses=get_statuses(page),
            legend=page.get_text("#legend"),
            rows=read_csv(page.download_file("#files a[href$='tracks.csv']")),
            image_element_count=page.evaluate("() => document.images.length"),
            name_input_widths=page.get_properties(NAME_INPUTS, "clientWidth"),
        )

        click_command(page, "point")
        go_to_frame(page, 10)
        drag_pixel(page, (250, 200), (280, 220))
        go_to_frame(page, 12)
        page.wait_for_element("#outdated")
        session.statuses_after_move = get_statuses(page)
    assert not page.pop_errors()
    return session


def test_form_opens_the_selected_video_and_calibration(stereo_session, recordings_directory):
    assert stereo_session.title == f"{recordings_directory.name}/{HTML_NAME}.avi"
    assert stereo_session.metadata.endswith("3D")


def test_list_shows_the_state_of_points_and_regions(stereo_session):
    assert stereo_session.statuses == ["measured", "measured", "measured", ""]


def test_downloaded_table_has_the_clicked_points(stereo_session):
    rows = stereo_session.rows[:2]
    assert parse_columns(rows, "frame", "u", "v") == pytest.approx(np.array([[10, 70, 80], [10, 250, 200]]), abs=0.5)
    assert [row["name"] for row in rows] == [HTML_NAME, "P2"]


def test_plotted_distance_matches_the_table(stereo_session):
    plotted_millimetres = float(stereo_session.legend.rpartition(": ")[2].split()[0])
    first_position, second_position = parse_columns(stereo_session.rows[-2:], *"xyz")
    assert plotted_millimetres == pytest.approx(1000 * np.linalg.norm(first_position - second_position), abs=0.06)


def test_names_are_not_parsed_as_html(stereo_session):
    assert stereo_session.image_element_count == 0


def test_name_inputs_stay_wide_after_a_3d_run(stereo_session):
    assert min(stereo_session.name_input_widths) > 200


def test_moved_point_loses_its_track(stereo_session):
    assert [bool(status) for status in stereo_session.statuses_after_move] == [True, False, True, False]


@pytest.mark.filterwarnings("always::stir_tracking.errors.StirWarning")  # as the command does
def test_swapped_videos_are_not_reported_as_3d(page, open_page, recordings_directory):
    source = SourceConfig(
        recordings_directory / "right.avi",
        recordings_directory / f"{HTML_NAME}.avi",
        (recordings_directory / "left.yaml", recordings_directory / "right.yaml"),
    )
    open_page(source=source, tracker="tether")
    assert run_task(page, "track").startswith("Tracked 16 frames in 2D. Depth was withheld.")
    assert "swapped" in page.get_text("#notes")


def test_reported_frame_count_starts_at_the_query_frame(page, open_page):
    open_page()
    go_to_frame(page, 15)
    click_pixels(page, PIXELS[0])
    assert run_task(page, "track").startswith("Tracked 1 frame in 2D")


def test_range_input_shows_the_value_that_is_saved(page, open_page, tmp_path):
    open_page()
    for text, expected_end in (("5", 5), ("500", 15), ("3.4", 3), ("-2", 0), ("", None)):
        page.fill_input("#end", text)
        page.press_keys("Enter")
        assert read_annotations(page, tmp_path)["end"] == expected_end
        assert get_value(page, "#end") == ("" if expected_end is None else str(expected_end))


def test_tracking_uses_the_range_that_was_just_typed(page, open_page):
    open_page(PIXELS[:1])
    for text, expected_frame_count in (("0", 1), ("500", 16)):
        page.fill_input("#end", text)
        assert run_task(page, "track").startswith(f"Tracked {expected_frame_count} frame")
    page.fill_input("#start", "4")
    assert run_task(page, "track").startswith("P1 was added on frame 0, but the range starts at frame 4")


def test_names_appear_in_the_plot_and_the_tables(page, open_page):
    run_directory = open_page(PIXELS[:2]).workspace.directory / "run"
    page.fill_input(NAME_INPUTS, "=1+1")
    page.press_keys("Enter")
    page.wait_for_text("#legend", "=1+1: ")
    click_command(page, "distance")
    click_pixels(page, *PIXELS[:2])
    page.fill_input(NAME_INPUTS, "gap", index=2)
    run_task(page, "track")
    page.wait_for_text("#legend", "gap: ")
    assert {row["pair"] for row in read_csv(run_directory / "distances.csv")} == {"gap"}
    assert {row["name"] for row in read_csv(run_directory / "tracks.csv")} == {"'=1+1", "P2"}
    page.fill_input(NAME_INPUTS, "", index=2)
    page.press_keys("Enter")
    page.wait_for_text("#legend", "=1+1 to P2: ")


def test_automatic_grid_is_removed_if_tracking_fails(page, open_page, tmp_path, monkeypatch):
    def raise_error(*_, **__):
        raise StirError("the tracker failed: increase `max_points`")

    open_page()
    monkeypatch.setattr(Tracker, "update", raise_error)
    assert run_task(page, "track") == "the tracker failed: increase the max_points setting"
    assert read_annotations(page, tmp_path)["points"] == []


def test_automatic_grid_and_playback_are_limited_to_the_range(page, open_page, tmp_path):
    open_page(start=6, end=9)
    assert run_task(page, "track").startswith("Tracked 4 frames")
    assert {point["frame"] for point in read_annotations(page, tmp_path)["points"]} == {6}
    for _ in range(2):  # the second playback starts at the end of the range
        page.press_keys("Space")
        page.wait_for_text("#play", "Play")
        assert get_value(page, "#frame") == "9"


def test_layout_has_no_clipped_or_covered_element_with_a_grid(page, open_page):
    open_page(end=3)
    assert page.evaluate(FIND_CLIPPED_ELEMENTS_SCRIPT) == []
    run_task(page, "track")
    wait_until(lambda: len(page.get_properties("#legend span")) == 8)
    assert page.evaluate(FIND_CLIPPED_ELEMENTS_SCRIPT) == []
    click_command(page, "label")
    assert page.evaluate(FIND_CLIPPED_ELEMENTS_SCRIPT) == []
    assert get_bounds(page, "#list")["bottom"] <= get_bounds(page, "#task")["top"]


# Editing


def test_points_and_regions_are_added_by_keyboard(page, open_page, tmp_path):
    open_page()
    page.press_keys("k Enter ArrowLeft Enter" + " Shift+ArrowUp" * 7 + " Enter")
    page.press_keys("Shift+ArrowUp m r Enter ArrowRight ArrowRight Enter ArrowDown ArrowDown Enter o")
    page.press_keys("Control+z Control+Shift+z")
    annotations = read_annotations(page, tmp_path)
    assert [point["at"] for point in annotations["points"]] == [[160, 128], [152, 128], [152, 120]]
    assert len(annotations["regions"][0]["corners"]) == 3


def test_double_click_removes_one_row_and_leaves_space_for_playback(page, open_page):
    open_page()
    click_pixels(page, *PIXELS)
    page.click("#list [aria-label='Remove P1']", click_count=2)
    page.press_keys("Space")
    wait_for_frame(page, 15)
    assert get_names(page) == ["P2", "P3"]


def test_grid_is_added_once(page, open_page, tmp_path):
    open_page()
    click_command(page, "addGrid", click_count=2)
    page.wait_for_element(NAME_INPUTS)
    page.press_keys("g")
    page.wait_for_text("#message", "already has a grid")
    pixels = [tuple(point["at"]) for point in read_annotations(page, tmp_path)["points"]]
    assert len(pixels) == len(set(pixels))


def test_drag_outside_the_query_frame_shows_a_message(page, open_page, tmp_path):
    open_page(PIXELS[2:])
    expected_annotations = read_annotations(page, tmp_path)
    go_to_frame(page, 5)
    drag_pixel(page, PIXELS[2], (200, 200))
    assert "P1 was added on frame 0: move it there" in page.get_text("#message")
    assert read_annotations(page, tmp_path) == expected_annotations


# Labelling


def test_points_are_tracked_and_labelled_by_keyboard(page, open_page, tmp_path):
    open_page(PIXELS)
    page.press_keys("t")
    assert wait_for_task(page).startswith("Tracked 16 frames in 2D")
    page.press_keys("l")
    while not page.evaluate("() => document.activeElement.id === 'label-rate'"):
        page.press_keys("Tab")
    page.press_keys("Control+a 5 Enter n")
    wait_for_frame(page, 5)
    page.press_keys("c h n")
    wait_for_frame(page, 10)
    page.press_keys("] k + Shift+ArrowRight Shift+ArrowDown m")
    assert page.get_text("#label-status").startswith("0 of 3 frames done")
    page.press_keys("n")
    wait_for_frame(page, 15)
    page.press_keys("a ] Delete s")
    assert wait_for_task(page).startswith("Saved 5 labels in 1 clip")

    labels = read_json(next(tmp_path.glob("*/clips/*/labels.json")))
    assert {frame: [label["how"] for label in row] for frame, row in labels.items()} == {
        "0": ["chosen"] * 3,
        "5": ["confirmed", "hidden", "unchecked"],
        "10": ["unchecked", "moved", "unchecked"],
        "15": ["confirmed", "unchecked", "confirmed"],
    }
    assert labels["10"][1]["at"] == [161, 129]


def test_small_corrections_are_stored(page, open_page, tmp_path):
    open_page([*PIXELS, [262, 200]])
    start_labelling(page)
    click_pixels(page, (62, 61))
    page.press_keys("c k Shift+ArrowRight Shift+ArrowRight Enter c")
    drag_pixel(page, (250, 200), (251.5, 200))  # 3 screen pixels
    page.press_keys("c")
    click_pixels(page, (251.5, 194))  # just outside P3's ring
    page.press_keys("c")
    assert set(read_labels(page, tmp_path).values()) == {"moved"}
    expected_pixels = [[62, 61], [162, 128], [251.5, 200], [251.5, 194]]
    assert np.allclose(list(read_labels(page, tmp_path, "at").values()), expected_pixels, atol=0.6)


def test_double_click_on_another_point_selects_it_without_labelling(page, open_page, tmp_path):
    open_page(PIXELS[:2])
    start_labelling(page)
    page.click_at(to_screen_position(page, IMAGE_SIZE, (161, 128)), click_count=2)
    assert get_selected_name(page) == "P2"
    assert read_labels(page, tmp_path) == {}


def test_double_click_on_a_button_labels_one_point_and_selection_only_advances(page, open_page, tmp_path):
    open_page([*PIXELS, [60, 200]])
    start_labelling(page)
    page.press_keys("]")
    click_command(page, "confirm", click_count=2)
    assert get_selected_name(page) == "P3"
    click_command(page, "labelHidden", click_count=2)
    assert read_labels(page, tmp_path) == {("P2", 5): "confirmed", ("P3", 5): "hidden"}
    page.press_keys("c")
    assert get_selected_name(page) == "P4"


LABEL_DISCARDING_ACTIONS = {
    "remove all": lambda page: click_command(page, "removeAll"),
    "remove row": lambda page: page.click("#list [aria-label='Remove P1']"),
    "delete key": lambda page: page.press_keys("] Delete"),
    "move": lambda page: drag_pixel(page, PIXELS[0], (90, 90)),
}
P1_LABELS = {"point-1": {"5": {"at": PIXELS[0], "how": "confirmed"}}}


def test_declined_confirmation_preserves_labels(page, open_page, tmp_path):
    open_page(PIXELS[:1], labels=P1_LABELS)
    for discard_labels in LABEL_DISCARDING_ACTIONS.values():
        discard_labels(page)
        page.wait_for_text("#confirmation", "1 label")
        close_confirmation(page, should_accept=False)
        assert read_labels(page, tmp_path) == {("P1", 5): "confirmed"}


@pytest.mark.parametrize(
    ("action", "expected_names"), [("remove all", ["P1"]), ("remove row", ["P1"]), ("move", ["P1", "P2"])]
)
def test_discarded_labels_can_be_restored_after_a_reload(page, open_page, tmp_path, action, expected_names):
    open_page(PIXELS[:1], labels=P1_LABELS)
    LABEL_DISCARDING_ACTIONS[action](page)
    close_confirmation(page, should_accept=True)
    page.wait_for_element("#removed")
    assert read_labels(page, tmp_path) == {}

    page.reload()
    page.click("#removed summary")
    page.click("#removed li button")
    assert list(read_labels(page, tmp_path, "at").values()) == PIXELS[:1]
    assert get_names(page) == expected_names


def test_input_does_not_pass_through_a_dialog_or_a_message(page, open_page, tmp_path):
    open_page(PIXELS[:1])
    start_labelling(page)
    click_command(page, "showHelp")
    page.click("#help dd")
    page.press_keys("h c Escape")
    page.wait_for_element(NO_OPEN_DIALOG)
    assert read_labels(page, tmp_path) == {}
    page.press_keys("h")
    assert read_labels(page, tmp_path) == {("P1", 5): "hidden"}

    page.press_keys("n")  # shows a message over the image
    page.click("#message button", click_count=2)
    assert not page.get_text("#message")
    assert read_labels(page, tmp_path) == {("P1", 5): "hidden"}


def test_next_to_label_skips_finished_frames(page, open_page):
    open_page(PIXELS[:1], label_rate=5)
    start_labelling(page, 10)
    page.press_keys("c")
    go_to_frame(page, 5)
    for key, expected_frame in (("n", "15"), ("b", "5"), (">", "10"), ("n", "15")):
        page.press_keys(key)
        assert get_value(page, "#frame") == expected_frame
    page.press_keys("n")
    assert "Unfinished: 2 frames in all, from frame 5" in page.get_text("#message")


def test_saved_clip_is_reported_outdated_after_a_label_changes(page, open_page):
    open_page(PIXELS[:2])
    start_labelling(page, 2)
    page.press_keys("c")
    assert run_task(page, "saveClips").startswith("Saved 1 label in 1 clip")
    assert "labels.json" in page.get_text("#files")
    page.press_keys("h")
    page.wait_for_element("#clips-outdated")
    assert page.get_text("#task-text") == ""
    page.reload()
    page.wait_for_element("#clips-outdated")
    assert "labels.json" not in page.get_text("#files")
    assert run_task(page, "saveClips").startswith("Saved 2 labels in 1 clip")
    assert not page.get_text("#clips-outdated")


# Reloads, restarts and several windows


def test_reload_restores_frame_tool_zoom_and_selection(page, open_page):
    open_page(PIXELS)
    start_labelling(page)
    page.click("#list .status", index=1)
    page.press_keys("+ +")
    expected_zoom = page.get_text("#zoom")
    page.reload()
    wait_until(lambda: get_statuses(page) == ["measured"] * 3)
    assert get_value(page, "#frame") == "5"
    assert page.get_text("[aria-pressed=true]") == "Label"
    assert page.get_text("#zoom") == expected_zoom
    assert get_selected_name(page) == "P2"


def test_marks_are_shown_when_the_result_loads_before_the_image(page, open_page, monkeypatch):
    frame_cache = open_page(PIXELS).workspace.recording.frame_cache
    go_to_frame(page, 5)
    get_jpeg = frame_cache.get_jpeg
    resume_event = threading.Event()
    monkeypatch.setattr(frame_cache, "get_jpeg", lambda number: resume_event.wait(TIMEOUT_SECONDS) and get_jpeg(number))
    page.reload()
    page.wait_for_element("#plot")
    resume_event.set()
    wait_for_frame(page, 5)
    assert get_statuses(page) == ["measured"] * 3


def test_click_on_a_zoomed_image_has_subpixel_accuracy(page, open_page, tmp_path):
    image = np.zeros((*IMAGE_SIZE[::-1], 3), np.uint8)
    image[40, 300] = 255
    open_page(source=SourceConfig(write_images(tmp_path / "frames", [image] * 2)))
    page.scroll_at(to_screen_position(page, IMAGE_SIZE, (300, 40)), -1000)
    wait_until(lambda: int(page.get_text("#zoom").removesuffix("%")) >= 1000)
    page.click_at(page.evaluate(FIND_BRIGHT_CENTROID_SCRIPT))
    assert read_annotations(page, tmp_path)["points"][0]["at"] == pytest.approx([300, 40], abs=0.1)


def test_edits_of_two_windows_survive_a_killed_server_behind_a_tunnel(page, second_page, tmp_path):
    image_directory = write_images(tmp_path / "frames", [np.zeros((*IMAGE_SIZE[::-1], 3), np.uint8)] * 2)

    def open_through_tunnel(window, server):
        tunnel.target_port = server.port
        window.open_url(server.url.replace(f":{server.port}/", f":{tunnel.server_address[1]}/"))

    with open_tunnel() as tunnel:
        # Without an input, the command lists its working directory.
        with serve_in_subprocess("--out", tmp_path, working_directory=image_directory) as server:
            open_through_tunnel(page, server)
            page.click("#open-form button")
            wait_for_frame(page, 0)
            click_pixels(page, (50, 50))
            read_annotations(page, tmp_path)
            open_through_tunnel(second_page, server)
            wait_for_frame(second_page, 0)
        for window, pixel in ((page, (100, 100)), (second_page, (150, 150))):
            click_pixels(window, pixel)
            window.wait_for_text("#saving", "Not saved")
        second_page.open_url("about:blank")

        with serve_in_thread(SourceConfig(image_directory), tmp_path) as server:
            open_through_tunnel(page, server)
            wait_for_frame(page, 0)
            points = read_annotations(page, tmp_path)["points"]
    assert [point["name"] for point in points] == ["P1", "P2", "P3"]
    assert np.allclose(sorted(point["at"] for point in points), [[50, 50], [100, 100], [150, 150]], atol=0.5)


def test_two_windows_merge_labels_and_undo_only_their_own(page, second_page, open_page, tmp_path):
    server = open_page()
    click_pixels(page, *PIXELS)
    read_annotations(page, tmp_path)
    second_page.open_url(server.url)
    for window in (page, second_page):
        start_labelling(window)
    with server.workspace.store._lock:  # both windows edit the same revision
        page.press_keys("h")
        second_page.press_keys("] h")
    for window in (page, second_page):
        window.wait_for_text("#label-status", "Unchecked on this frame: 1.")
    assert read_labels(page, tmp_path) == {("P1", 5): "hidden", ("P2", 5): "hidden"}

    page.press_keys("Control+z")
    assert read_labels(page, tmp_path) == {("P2", 5): "hidden"}
    page.press_keys("Control+z Control+z Control+z")  # reverts the addition of each point
    assert read_labels(page, tmp_path) == {("P2", 5): "hidden"}
    wait_until(lambda: get_names(second_page) == ["P2"])


def test_conflicting_label_is_reported_and_both_windows_converge(page, second_page, open_page, tmp_path):
    server = open_page(PIXELS[:1])
    second_page.open_url(server.url)
    second_page.wait_for_text("#list", "measured")
    for window in (page, second_page):
        start_labelling(window)
    with server.workspace.store._lock:  # both windows edit the same revision
        page.press_keys("h")
        second_page.press_keys("c")
    wait_until(lambda: "Not applied: 1 change" in page.get_text("#message") + second_page.get_text("#message"))
    expected_statuses = [read_labels(page, tmp_path)["P1", 5]]
    assert get_statuses(page) == expected_statuses
    assert get_statuses(second_page) == expected_statuses


def test_second_window_shows_the_latest_run(page, second_page, open_page):
    second_page.open_url(open_page(PIXELS[:1]).url)
    second_page.wait_for_text("#list", "measured")
    go_to_frame(second_page, 5)
    drag_pixel(page, PIXELS[0], (90, 90))
    wait_until(lambda: get_statuses(second_page) == [""])
    run_task(page, "track")
    wait_until(lambda: get_statuses(second_page) == ["measured"])
