"""Keeping what was loaded from files apart from what is later written to them."""

import logging
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

log = logging.getLogger("inferry")


class Stamp(NamedTuple):
    """What any write to a file changes."""

    size: int
    modified: int
    inode: int

    @classmethod
    def of(cls, status: os.stat_result) -> "Stamp":
        return cls(status.st_size, status.st_mtime_ns, status.st_ino)


def stamps(paths: Iterable[Path]) -> dict[Path, Stamp]:
    """Of the files that are there, and of all those in the folders."""
    found: dict[Path, Stamp] = {}
    visited: set[str] = set()

    def visit(path: Path) -> None:
        with suppress(OSError):
            if not path.is_dir():
                found[path] = Stamp.of(path.stat())
            elif (real := os.path.realpath(path)) not in visited:
                visited.add(real)
                for child in children(path):
                    visit(child)

    for path in paths:
        visit(path)
    return found


def first_changed(before: dict[Path, Stamp]) -> Path | None:
    now = stamps(before)
    return next((path for path, stamp in before.items() if now.get(path) != stamp), None)


def digest(path: Path) -> int | None:
    """Of a small file's content, for comparing within this process. None if it is missing."""
    with suppress(OSError):
        return hash(path.read_bytes())
    return None


def children(folder: Path) -> list[Path]:
    """In order, and without those that editors, Python and file systems keep for themselves."""
    skipped = (".", "__pycache__", "lost+found")
    return sorted(path for path in folder.iterdir() if not path.name.startswith(skipped))


@contextmanager
def private_copy(file: Path, companions: Sequence[Path] = ()) -> Iterator[Path]:
    """For a library that maps its files: a write to a mapped file changes its model, or ends the
    process. The copies lose their names after the block, and last for as long as they are mapped.
    """
    with ExitStack() as stack:
        try:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="inferry-")))
            for each in (file, *companions):
                copy = folder / each.relative_to(file.parent)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(each, copy)
        except OSError as error:
            stack.close()
            folder = file.parent
            log.warning(
                "%s is used in place, so don't write over it or its weights while it is loaded. A "
                "copy in TMPDIR would prevent that, but failed: %s.",
                *(file, error.strerror),
            )
        yield folder / file.name
