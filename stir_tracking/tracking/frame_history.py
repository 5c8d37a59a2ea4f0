"""The last few seconds of frames, on which a point can still be added."""

from collections import deque

import numpy as np

from stir_tracking.errors import StirError
from stir_tracking.tracking.method import HistoryEntry

MAX_HISTORY_LENGTH = 300
STAMP_TOLERANCE = 1e-3  # seconds


class FrameHistory:
    def __init__(self) -> None:
        self._entries: deque[HistoryEntry] = deque(maxlen=MAX_HISTORY_LENGTH)

    def __bool__(self) -> bool:
        return bool(self._entries)

    @property
    def latest_stamp(self) -> float:
        return self._entries[-1].stamp

    def compute_elapsed(self, stamp: float) -> float:
        """Return the seconds since the latest frame, rounded so that no track depends on the clock's origin."""
        return round(stamp - self.latest_stamp, 5) if self else 0.0

    def append(self, entry: HistoryEntry, max_age: float) -> None:
        """Add `entry`, and drop the entries that are more than `max_age` seconds older."""
        self._entries.append(entry)
        while entry.stamp - self._entries[0].stamp > max_age + STAMP_TOLERANCE:
            self._entries.popleft()

    def get_entries_since(self, stamp: float | None) -> list[HistoryEntry]:
        """Return the entries from the one nearest to `stamp` to the latest. None selects only the latest."""
        if not self:
            raise StirError("there is no frame yet: add points after the first frame")
        if stamp is None:
            return [self._entries[-1]]
        stamps = np.array([entry.stamp for entry in self._entries])
        if not stamps[0] - STAMP_TOLERANCE <= stamp <= stamps[-1] + STAMP_TOLERANCE:
            raise StirError(
                f"the stamp {stamp:.3f} is outside the recent frames, {stamps[0]:.3f} to {stamps[-1]:.3f}: "
                "use a stamp in that range, or increase `history`"
            )
        return list(self._entries)[np.abs(stamps - stamp).argmin() :]
