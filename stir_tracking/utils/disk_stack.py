"""A stack in a temporary file, to reverse a sequence that does not fit in memory."""

import pickle
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from stir_tracking.errors import StirError

_OFFSET_BYTES = 8


class DiskStack:
    """Each pickled item is followed by the offset at which it starts."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._end_offset = 0

    def push(self, item: Any) -> None:
        try:
            self._file.seek(self._end_offset)
            pickle.dump(item, self._file, pickle.HIGHEST_PROTOCOL)
            self._file.write(self._end_offset.to_bytes(_OFFSET_BYTES, "little"))
            self._file.flush()
        except OSError as error:
            directory = tempfile.gettempdir()
            raise StirError(f"cannot write to {directory} ({error.strerror}): free disk space, or set TMPDIR") from None
        self._end_offset = self._file.tell()

    def drain(self) -> Iterator[Any]:
        """Pop and yield every item, last in first out."""
        while self._end_offset:
            self._file.seek(self._end_offset - _OFFSET_BYTES)
            self._end_offset = self._file.seek(int.from_bytes(self._file.read(_OFFSET_BYTES), "little"))
            yield pickle.load(self._file)


@contextmanager
def open_disk_stack() -> Iterator[DiskStack]:
    """Yield an empty stack. Its file is unlinked, so it is private and is freed when the process exits."""
    file = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        yield DiskStack(file)
    finally:
        with suppress(OSError):  # closing repeats a failed flush, which `push` has reported
            file.close()
