"""Opens a 10-minute 1080p video with `stir view`, and measures the latency of seeking in a browser.

The video is 10 s of the synthetic scene with sensor noise, encoded as H.264 at 8 Mbit/s and repeated 60 times.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import av
import cv2
import numpy as np
from track_video import repeat_video

from stir_tracking.sources.synthetic import SyntheticScene

sys.path.insert(0, str(Path(__file__).parents[1] / "test"))
from view_browsers import launch_browser
from view_harness import get_bounds, go_to_frame, serve_in_subprocess, wait_for_frame

IMAGE_SIZE = (1920, 1080)
FRAME_RATE = 25
SEGMENT_FRAME_COUNT = 250
SEGMENT_COUNT = 60
INITIAL_IDLE_SECONDS = 8  # the user looks at the first frame
PLAYBACK_START_FRAME = 9000
PLAYBACK_SECONDS = 5
# Sets the slider. Returns the milliseconds until the image first changes, the distance in frames of that image from the
# requested frame, and the milliseconds until the requested frame is displayed.
SEEK_SCRIPT = """(requestedFrame) => new Promise((resolve) => {
    const slider = document.querySelector("#slider");
    const canvas = document.querySelector("#image");
    const startTime = performance.now();
    let firstChange;
    const observer = new MutationObserver(([{ oldValue }]) => {
        const { frame } = canvas.dataset;
        if (frame !== oldValue) firstChange ??= [performance.now() - startTime, Math.abs(frame - requestedFrame)];
        if (Number(frame) !== requestedFrame) return;
        observer.disconnect();
        resolve([...(firstChange ?? [0, 0]), performance.now() - startTime]);
    });
    observer.observe(canvas, { attributeFilter: ["data-frame"], attributeOldValue: true });
    slider.value = requestedFrame;
    slider.dispatchEvent(new Event("input"));
})"""
RECORD_DISPLAYED_FRAMES_SCRIPT = """() => {
    const canvas = document.querySelector("#image");
    window.displayedFrames = new Set();
    const observer = new MutationObserver(() => displayedFrames.add(canvas.dataset.frame));
    observer.observe(canvas, { attributeFilter: ["data-frame"] });
}"""
COUNT_DISPLAYED_FRAMES_SCRIPT = "() => displayedFrames.size"


def write_segment(path, keyframe_interval):
    scene = SyntheticScene((640, 360))
    rng = np.random.default_rng(0)
    noise_images = [rng.integers(0, 8, (*IMAGE_SIZE[::-1], 3), np.uint8) for _ in range(7)]
    with av.open(path, "w") as container:
        options = {"preset": "veryfast", "g": str(keyframe_interval), "sc_threshold": "0", "b": "8M"}
        stream = container.add_stream("h264", FRAME_RATE, options=options, width=IMAGE_SIZE[0], height=IMAGE_SIZE[1])
        for number in range(SEGMENT_FRAME_COUNT):
            image = cv2.resize(scene.render(0, number / FRAME_RATE), IMAGE_SIZE)
            noisy_image = cv2.add(image, noise_images[number % len(noise_images)])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(noisy_image, "rgb24")))
        container.mux(stream.encode())


def write_long_video(directory, keyframe_interval):
    """Return the video's path. An existing video is reused."""
    path = directory / "long.mp4"
    if path.exists():
        return path
    segment_path = directory / "loop.mp4"
    write_segment(segment_path, keyframe_interval)
    return repeat_video(segment_path, SEGMENT_FRAME_COUNT / FRAME_RATE, SEGMENT_COUNT, path)


def print_latencies(name, milliseconds):
    print(f"{name}: median {np.median(milliseconds):.0f} ms, maximum {max(milliseconds):.0f} ms")


def measure_seeking(page, seed):
    measurements = []
    for frame in np.random.default_rng(seed).integers(0, SEGMENT_FRAME_COUNT * SEGMENT_COUNT, 20).tolist():
        measurements.append(page.evaluate(SEEK_SCRIPT, frame))
        time.sleep(0.1)
    preview_latencies, preview_distances, exact_latencies = np.transpose(measurements)
    print_latencies(
        f"seek, to a preview (at most {preview_distances.max() / FRAME_RATE:.1f} s away)", preview_latencies
    )
    print_latencies("seek, to the exact frame", exact_latencies)


def measure_dragging(page):
    bounds = get_bounds(page, "#slider")
    page.move_mouse((bounds["x"] + 10, bounds["y"] + 5))
    page.set_mouse_button(True)
    page.evaluate(RECORD_DISPLAYED_FRAMES_SCRIPT)
    start_time = time.perf_counter()
    for x in np.linspace(bounds["x"] + 10, bounds["right"] - 10, 120).tolist():
        page.move_mouse((x, bounds["y"] + 5))
    frame_count = page.evaluate(COUNT_DISPLAYED_FRAMES_SCRIPT)
    print(f"drag: {frame_count / (time.perf_counter() - start_time):.0f} frames per second")
    page.set_mouse_button(False)


def measure_stepping(page):
    for name, start_frame, direction in (("forward", 3210, 1), ("back", 7240, -1)):
        go_to_frame(page, start_frame)
        time.sleep(1.5)
        latencies = []
        for step_count in range(1, 101):
            latencies.append(page.evaluate(SEEK_SCRIPT, start_frame + direction * step_count)[2])
            time.sleep(0.05)
        print_latencies(f"step {name}", latencies)


def measure_playback(page):
    go_to_frame(page, PLAYBACK_START_FRAME)
    page.evaluate(RECORD_DISPLAYED_FRAMES_SCRIPT)
    page.press_keys("Space")
    time.sleep(PLAYBACK_SECONDS)
    frame_count = page.evaluate(COUNT_DISPLAYED_FRAMES_SCRIPT)
    last_frame = int(page.get_properties("#frame", "value")[0])
    page.press_keys("Space")
    speed = (last_frame - PLAYBACK_START_FRAME) / PLAYBACK_SECONDS / FRAME_RATE
    print(f"playback: {frame_count / PLAYBACK_SECONDS:.0f} frames per second, at {speed:.2f} times real time")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keyframes", type=int, default=250, help="The keyframe interval. Default: x264's 250.")
    parser.add_argument("--idle", type=float, default=0, help="Then wait for this many seconds, and seek again.")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="Store the video there, or reuse the stored one.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, launch_browser() as page:
        video = write_long_video(options.keep or Path(directory), options.keyframes)
        start_time = time.perf_counter()
        with serve_in_subprocess(video, "--out", directory) as server:
            link_seconds = time.perf_counter() - start_time
            page.open_url(server.url)
            wait_for_frame(page, 0)
            image_seconds = time.perf_counter() - start_time
            print(f"from the command to its link: {link_seconds:.2f} s; to the first image: {image_seconds:.2f} s")
            time.sleep(INITIAL_IDLE_SECONDS)
            measure_seeking(page, seed=0)
            measure_dragging(page)
            measure_stepping(page)
            measure_playback(page)
            if options.idle:
                time.sleep(options.idle)
                print(f"after {options.idle:g} s:")
                measure_seeking(page, seed=1)
                measure_dragging(page)


if __name__ == "__main__":
    main()
