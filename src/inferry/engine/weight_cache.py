"""Packed weights on disk, so that a second load only has to read them.

A file is the contents of a model's matrices, end to end. It is named by a digest of all that they
depend on, and gets its name only once it is whole, so whatever is found can be trusted.
"""

import fcntl
import hashlib
import logging
import os
import shutil
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from itertools import accumulate
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from inferry.core.errors import LoadError
from inferry.core.files import stamps
from inferry.core.paths import cache_folder, is_gguf
from inferry.core.units import read_size
from inferry.engine import _native
from inferry.engine.gguf.container import part_names

log = logging.getLogger("inferry")

_LAYOUT = "weights-1"  # the version of the names and contents below
_SIZE_VARIABLE, _USUAL_SIZE = "INFERRY_WEIGHT_CACHE_SIZE", "20GB"
_LEAST_BYTES = 200_000_000  # a smaller model is packed in a moment
_SPARED_DISK_BYTES = 10**9
_READ_BYTES = 1 << 26

Arrays = Sequence[NDArray[np.uint8]]


def place(checkpoint: Path, size: int, *facts: object) -> Path | None:
    """Where to keep about so many bytes that were packed from it, unless they aren't kept."""
    if not _LEAST_BYTES <= size <= _size_limit():
        return None
    files = [checkpoint]
    if is_gguf(checkpoint):
        files = [checkpoint.with_name(name) for name in part_names(checkpoint.name)]
    # The time of a change can't be set back, as that of a modification can.
    state = [(file.name, stamp, file.stat().st_ctime_ns) for file, stamp in stamps(files).items()]
    return cache_folder() / _LAYOUT / f"{_prefix(checkpoint)}-{_digest((_code(), state, facts))}"


def files_of(checkpoint: Path) -> list[Path]:
    return list((cache_folder() / _LAYOUT).glob(f"{_prefix(checkpoint)}-*"))


def read(file: Path, arrays: Arrays, threads: int) -> bool:
    """Fills the arrays, and returns whether it could."""
    pieces = [x[i : i + _READ_BYTES] for x in arrays for i in range(0, len(x), _READ_BYTES)]
    *offsets, size = accumulate(map(len, pieces), initial=0)
    try:
        with file.open("rb", buffering=0) as stream, ThreadPoolExecutor(threads) as pool:
            if os.fstat(descriptor := stream.fileno()).st_size != size:
                return False
            with suppress(OSError):
                os.utime(descriptor)  # for it is now the last to be evicted
            counts = pool.map(lambda piece, at: os.preadv(descriptor, [piece], at), pieces, offsets)
            return sum(counts) == size
    except OSError:
        return False


def write(file: Path, arrays: Arrays) -> None:
    """A failure costs only the next load its speed."""
    size, folder = sum(map(len, arrays)), file.parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _make_room(folder, size)
        if shutil.disk_usage(folder).free < size + _SPARED_DISK_BYTES:
            raise OSError("the disk is nearly full")
        with tempfile.NamedTemporaryFile(dir=folder, prefix="draft-") as draft:
            fcntl.flock(draft, fcntl.LOCK_EX)
            draft.writelines(array.data for array in arrays)
            draft.flush()
            os.fsync(draft.fileno())
            file.unlink(missing_ok=True)  # one that couldn't be read
            with suppress(FileExistsError):  # another process was first
                os.link(draft.name, file)
    except OSError as error:
        log.warning("The packed weights aren't kept in %s: %s.", folder, error.strerror or error)


def _make_room(folder: Path, size: int) -> None:
    """Drops what a crash left behind, and then the files that were used longest ago."""
    for draft in folder.glob("draft-*"):
        with suppress(OSError), draft.open("rb") as stream:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
            draft.unlink()
    files = sorted(stamps([folder]).items(), key=lambda each: each[1].modified)
    excess = size + sum(stamp.size for _, stamp in files) - _size_limit()
    for file, stamp in files:
        if excess > 0 and not file.name.startswith("draft-"):
            file.unlink(missing_ok=True)
            excess -= stamp.size


def _size_limit() -> int:
    try:
        return read_size(os.environ.get(_SIZE_VARIABLE) or _USUAL_SIZE)
    except ValueError as error:
        raise LoadError(f"{_SIZE_VARIABLE}: {error}") from None


@cache
def _code() -> str:
    """Any change to the engine might change how it packs."""
    digest = hashlib.sha256()
    for file in (*sorted(Path(__file__).parent.rglob("*.py")), Path(_native.__file__)):
        digest.update(file.read_bytes())
    return digest.hexdigest()


def _prefix(checkpoint: Path) -> str:
    """A GGUF file in the hub's cache is a link, which may be gone."""
    return _digest(str(checkpoint.parent.resolve() / checkpoint.name))


def _digest(facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:24]
