"""Writes H.264 video that browsers and presentation programs can play."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import cv2

from stir_tracking.errors import StirError
from stir_tracking.frames import Array, Frame
from stir_tracking.outputs.overlay import OverlayOutline, TrailBuffer, draw_outlines, draw_tracks
from stir_tracking.tracks import Tracks

TRAIL_LENGTH = 25  # frames
TICKS_PER_SECOND = 90_000
MAX_FRAME_DURATION = 60.0  # seconds
MAX_PENDING_FRAMES = 3
# FFmpeg's codes for OpenCV's conversion matrix and range, and for sRGB's primaries. Players guess unspecified values.
SMPTE_170M = 6
LIMITED_RANGE = 1
BT_709 = 1


@contextmanager
def open_h264_writer(
    path: Path, rate: float, quality: int = 18, preset: str = "veryfast"
) -> Iterator[Callable[[Array, float], None]]:
    """Yield `append(rgb_image, stamp)`. `quality` is x264's CRF, from 1, where lower is better."""
    try:
        # With the index at the start of the file, a browser can play and seek before the download ends.
        with av.open(str(path.resolve()), "w", "mp4", container_options={"movflags": "faststart"}) as container:
            encoder = _H264Encoder(container, rate, {"preset": preset, "crf": str(quality), "bf": "0"})
            yield encoder.append
            encoder.flush()
    except av.FFmpegError as error:
        if isinstance(error, OSError):  # such as a full disk, which the caller reports
            raise
        raise StirError(f"the video {path.name} could not be written ({error.strerror})") from None


@contextmanager
def open_overlay_writer(path: Path, rate: float, is_asynchronous: bool = True) -> Iterator[Callable[..., None]]:
    """Yield `append(frame, tracks, outlines=())`. With `is_asynchronous`, it returns before the frame is encoded."""
    pending: deque[Future[None]] = deque()
    max_pending_count = MAX_PENDING_FRAMES if is_asynchronous else 0
    trails = TrailBuffer(TRAIL_LENGTH)

    def encode_frame(frame: Frame, tracks: Tracks, outlines: Sequence[OverlayOutline]) -> None:
        trails.extend(tracks)
        canvas = draw_tracks(frame.left, tracks, trails)
        draw_outlines(canvas, outlines)
        append_image(canvas, frame.stamp)

    def append_frame(frame: Frame, tracks: Tracks, outlines: Sequence[OverlayOutline] = ()) -> None:
        pending.append(executor.submit(encode_frame, frame, tracks, outlines))
        while len(pending) > max_pending_count:
            pending.popleft().result()

    with open_h264_writer(path, rate, 23, "ultrafast") as append_image:  # any slower preset takes longer than tracking
        with ThreadPoolExecutor(1) as executor:
            yield append_frame
        for future in pending:
            future.result()


class _H264Encoder:
    def __init__(self, container: Any, rate: float, options: dict[str, str]) -> None:
        self._container = container
        self._stream = container.add_stream("h264", Fraction(max(rate, 1)).limit_denominator(1001), options=options)
        self._last_stamp: float | None = None
        self._pts = 0

    def append(self, image: Array, stamp: float) -> None:
        codec = self._stream.codec_context
        height, width = image.shape[:2]
        if height % 2 or width % 2:  # 4:2:0 subsampling requires even dimensions
            image = cv2.copyMakeBorder(image, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE)
        if self._last_stamp is None:
            codec.height, codec.width = image.shape[:2]
            codec.pix_fmt = "yuv420p"
            codec.colorspace = SMPTE_170M
            codec.color_range = LIMITED_RANGE
            codec.color_primaries = codec.color_trc = BT_709
            codec.time_base = Fraction(1, TICKS_PER_SECOND)
        else:
            duration = min(stamp - self._last_stamp, MAX_FRAME_DURATION)
            self._pts += max(round(duration * TICKS_PER_SECOND), 1)
        self._last_stamp = stamp
        planes: Any = cv2.cvtColor(image, cv2.COLOR_RGB2YUV_I420)
        video_frame = av.VideoFrame.from_ndarray(planes, "yuv420p")
        video_frame.pts = self._pts
        video_frame.time_base = codec.time_base
        self._container.mux(self._stream.encode(video_frame))

    def flush(self) -> None:
        if self._last_stamp is not None:
            self._container.mux(self._stream.encode())
