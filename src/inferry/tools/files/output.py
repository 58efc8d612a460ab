"""Where answers go, and how a run that was cut short goes on from where it was."""

import fcntl
import hashlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from time import monotonic
from typing import IO

import msgspec

from inferry.core.errors import InvalidRequestError, printable
from inferry.tools.files.row import Row

_VERSION = 1
_SAVE_SECONDS = 1
_START_ANEW = "To start anew, add --overwrite."


class ResumeRecord(msgspec.Struct):
    """Kept as `OUTPUT.resume` until the run is complete."""

    version: int
    job: dict[str, object]  # all that an answer depends on, besides its row
    rows: int = 0
    failures: int = 0
    digest: str = ""  # of those rows, as they were read
    size: int = 0  # of the output that holds their answers


class OutputFile:
    """With no `ledger`, as for a pipe, it can't resume."""

    def __init__(
        self, stream: IO[bytes], progress: ResumeRecord, ledger: Path | None = None
    ) -> None:
        self._stream, self.progress, self._ledger = stream, progress, ledger
        self._is_shown = stream.isatty()  # where a model's words must not command the terminal
        self._saved_at = monotonic()

    def resume(self, rows: Iterator[Row], opening: bytes) -> None:
        """Reads past the rows that have been answered, if they are still the same."""
        digest = ""
        for row in islice(rows, self.progress.rows):
            digest = _chained(digest, row)
        if digest != self.progress.digest:
            raise InvalidRequestError(
                f"The input's first {self.progress.rows} rows aren't those that the unfinished "
                f"output answers. {_START_ANEW}"
            )
        if self._ledger:
            self.save()
            self._stream.truncate(self.progress.size)
        if not self.progress.size:
            self._stream.write(opening)
            self.progress = msgspec.structs.replace(self.progress, size=len(opening))

    def add(self, row: Row, line: bytes, *, failed: bool) -> None:
        self._stream.write(printable(line.decode()).encode() if self._is_shown else line)
        # In one assignment, so that Ctrl-C can't come between the figures.
        old = self.progress
        self.progress = ResumeRecord(
            _VERSION,
            old.job,
            old.rows + 1,
            old.failures + failed,
            _chained(old.digest, row),
            old.size + len(line),
        )
        if not self._ledger or monotonic() > self._saved_at + _SAVE_SECONDS:
            self.save()

    def save(self) -> None:
        self._stream.flush()
        self._saved_at = monotonic()
        if self._ledger:
            os.fsync(self._stream.fileno())
            draft = self._ledger.with_suffix(".resume~")
            with draft.open("wb") as stream:
                stream.write(msgspec.json.encode(self.progress))
                stream.flush()
                os.fsync(stream.fileno())
            draft.replace(self._ledger)

    def complete(self) -> None:
        self.save()
        if self._ledger:
            self._ledger.unlink()


@contextmanager
def open_output(
    file: Path | None, job: dict[str, object], *, overwrites: bool
) -> Iterator[OutputFile]:
    """Nothing that the file holds is touched before `resume`."""
    fresh = ResumeRecord(_VERSION, msgspec.json.decode(msgspec.json.encode(job)))
    if file is None:
        yield OutputFile(sys.stdout.buffer, fresh)
        return
    with file.open("ab") as stream:
        if not file.is_file() or file.parent == Path("/dev"):
            yield OutputFile(stream, fresh)
            return
        try:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InvalidRequestError(f"Another run is writing {file}.") from None
        ledger, size = file.with_name(f"{file.name}.resume"), stream.tell()
        if overwrites or not size:
            yield OutputFile(stream, fresh, ledger)
        elif ledger.exists():
            yield OutputFile(stream, _read_ledger(ledger, fresh.job, size), ledger)
        else:
            raise InvalidRequestError(f"{file} exists, and is no unfinished run. {_START_ANEW}")


def _read_ledger(ledger: Path, job: dict[str, object], size: int) -> ResumeRecord:
    try:
        progress = msgspec.json.decode(ledger.read_bytes(), type=ResumeRecord)
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{ledger} can't be read: {error}. {_START_ANEW}") from None
    changed = [name for name in {**job, **progress.job} if job.get(name) != progress.job.get(name)]
    if progress.version != _VERSION:
        fault = f"is of version {progress.version}, which needs a later Inferry"
    elif changed:
        fault = f"is of a run with another {changed[0]}: {progress.job.get(changed[0])!r}"
    elif not 0 <= progress.size <= size or progress.rows < 0:
        fault = "tells of more than the output holds"
    else:
        return progress
    raise InvalidRequestError(f"{ledger} {fault}. {_START_ANEW}")


def _chained(digest: str, row: Row) -> str:
    content = digest.encode() + msgspec.json.encode(row.fields)
    return hashlib.blake2b(content, digest_size=16).hexdigest()
