"""Where answers go, and how a run that was cut short goes on from where it was."""

import fcntl
import hashlib
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from time import monotonic
from typing import IO

import msgspec

from inferry.core.errors import InvalidRequestError, printable, quote
from inferry.tools.files.row import Row

_VERSION = 1
_SAVE_SECONDS = 1
_START_ANEW = "To start anew, add --overwrite."
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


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
            with _replacing(self._ledger) as stream:
                stream.write(msgspec.json.encode(self.progress))

    def complete(self) -> None:
        self.save()
        if self._ledger:
            self._ledger.unlink()

    def complete_as(self, file: Path, convert: Callable[[Path, IO[bytes]], None]) -> None:
        """For a format that is made from the lines, once they are all there."""
        self.save()
        lines = Path(self._stream.name)
        with _replacing(file) as stream:
            convert(lines, stream)
        self.complete()
        lines.unlink()


def is_parquet(file: Path | None) -> bool:
    return file is not None and file.suffix.lower() in (".parquet", ".pq")


@contextmanager
def open_output(
    file: Path | None, job: dict[str, object], *, overwrites: bool
) -> Iterator[OutputFile]:
    """Nothing that the file holds is touched before `resume`."""
    fresh = ResumeRecord(_VERSION, msgspec.json.decode(msgspec.json.encode(job)))
    if file is None:
        yield OutputFile(sys.stdout.buffer, fresh)
        return
    ledger = _beside(file, "resume")
    if file.suffix.lower() in _WORKBOOKS and not ledger.exists():
        raise InvalidRequestError("A run writes no workbook. Name a .csv, which spreadsheets open.")
    lines = _lines_for_parquet(file, ledger, overwrites=overwrites) if is_parquet(file) else file
    with lines.open("ab") as stream:
        if not lines.is_file() or lines.parent == Path("/dev"):
            yield OutputFile(stream, fresh)
            return
        try:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InvalidRequestError(f"Another run is writing {file}.") from None
        size = stream.tell()
        if overwrites or not size:
            progress = fresh
        elif ledger.exists():
            progress = _read_ledger(ledger, fresh.job, size)
        else:
            raise _exists(lines)
        try:
            yield OutputFile(stream, progress, ledger)
        finally:
            if lines != file and not ledger.exists() and not stream.tell():
                lines.unlink(missing_ok=True)  # the run never began


def _lines_for_parquet(file: Path, ledger: Path, *, overwrites: bool) -> Path:
    """Where answers are kept, as JSON Lines, until they are complete."""
    lines = _beside(file, "rows")
    if file.exists() and not file.is_file():
        raise InvalidRequestError(f"Parquet is written to a plain file, which {file} is not.")
    if file.exists() and file.stat().st_size and not overwrites:
        if not ledger.exists():
            raise _exists(file)
        if not lines.exists():
            with file.open("rb") as stream:
                if stream.read(1) != b"{":
                    raise _exists(file)
            file.rename(lines)  # release 0.1.0 wrote JSON Lines under any name
    return lines


def _beside(file: Path, ending: str) -> Path:
    return file.with_name(f"{file.name}.{ending}")


def _exists(file: Path) -> InvalidRequestError:
    return InvalidRequestError(f"{file} exists, and is no unfinished run. {_START_ANEW}")


@contextmanager
def _replacing(file: Path) -> Iterator[IO[bytes]]:
    """Whenever the process is killed, the file is either the old one or the whole new one."""
    draft = file.with_name(f"{file.name}~")
    with draft.open("wb") as stream:
        yield stream
        stream.flush()
        os.fsync(stream.fileno())
    draft.replace(file)


def _read_ledger(ledger: Path, job: dict[str, object], size: int) -> ResumeRecord:
    try:
        progress = msgspec.json.decode(ledger.read_bytes(), type=ResumeRecord)
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{ledger} can't be read: {error}. {_START_ANEW}") from None
    changed = [name for name in {**job, **progress.job} if job.get(name) != progress.job.get(name)]
    if progress.version != _VERSION:
        fault = f"is of version {progress.version}, which needs a later Inferry"
    elif changed:
        fault = f"is of a run with another {changed[0]}: {quote(progress.job.get(changed[0]))}"
    elif not 0 <= progress.size <= size or progress.rows < 0:
        fault = "tells of more than the output holds"
    else:
        return progress
    raise InvalidRequestError(f"{ledger} {fault}. {_START_ANEW}")


def _chained(digest: str, row: Row) -> str:
    content = digest.encode() + msgspec.json.encode(row.fields)
    return hashlib.blake2b(content, digest_size=16).hexdigest()
