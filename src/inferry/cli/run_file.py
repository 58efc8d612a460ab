"""`inferry run` with `--input`."""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import closing
from functools import cache
from pathlib import Path

from tqdm import tqdm

from inferry.core.errors import InvalidRequestError, printable
from inferry.core.model import Capability
from inferry.tools.files.folders import listing
from inferry.tools.files.job import answered
from inferry.tools.files.output import OutputFile, open_output
from inferry.tools.files.row import FileFormat, FileLayout
from inferry.tools.files.rows import Rows
from inferry.tools.files.tasks import RowTask, TaskOptions, task_for
from inferry.tools.files.writing import Writer, writer_for

_FAILURES_SHOWN = 5
_BAR = "{percentage:3.0f}%|{bar}| {desc} rows [{elapsed}<{remaining}]"
_COUNTER = "{desc} rows [{elapsed}]"  # for a pipe, whose length isn't known

# tqdm's own lock is a semaphore, which Python may report as leaked after an interrupted run.
tqdm.set_lock(threading.RLock())


def run_file(
    load: Callable[[], Capability],
    question: TaskOptions,
    job: dict[str, object],
    source: Path,
    target: Path | None,
    layout: FileLayout,
    *,
    overwrites: bool,
) -> None:
    """The files are looked at first, since the model may take long to load."""
    is_piped = str(source) == "-"
    if source.is_dir():
        load = cache(load)  # which files count depends on the model
        stream, layout = listing(source, load()), FileLayout(FileFormat.jsonl, "file")
    else:  # not `sys.stdin`, which Python can't close at its exit while a thread waits on it
        stream = open(os.dup(0) if is_piped else source, "rb")  # noqa: SIM115, PTH123
    status = os.fstat(stream.fileno())
    if target and target.is_file() and os.path.samestat(status, target.stat()):
        raise InvalidRequestError("The output would replace the input. Name another file.")
    name = "Standard input" if is_piped else str(source)
    rows = Rows(stream, name, layout)
    if rows.header_line > 1:
        _tell(f"Line {rows.header_line} is the header, and what is above it is passed over.")
    job = {**job, "column": layout.column, "header": rows.columns}
    with open_output(target, job, overwrites=overwrites) as output, closing(load()) as model:
        task = task_for(model, question)
        writer = writer_for(target, rows.columns, task.columns)
        output.resume(iter(rows), writer.opening())
        if output.progress.rows:
            _tell(f"Resuming after row {output.progress.rows}.")
        try:
            _work(rows, task, writer, output, is_on_screen=not target and sys.stdout.isatty())
        except KeyboardInterrupt:
            output.save()
            _tell("Interrupted." + " The same command resumes." * (target is not None))
            os._exit(130)  # the model's threads are in the middle of rows that no one will read
        output.complete()
    done = output.progress
    _tell(f"{done.rows} row(s), of which {done.failures} failed.")
    if done.failures == done.rows:
        raise InvalidRequestError("No row was answered." if done.rows else f"{name} has no rows.")


def _work(
    rows: Rows, task: RowTask, writer: Writer, output: OutputFile, *, is_on_screen: bool
) -> None:
    is_shown = sys.stderr.isatty() and not is_on_screen
    lines = rows.count_lines() if is_shown else None
    with tqdm(
        desc=f"{output.progress.rows:,}",
        initial=output.progress.rows,
        total=lines,
        bar_format=_BAR if lines else _COUNTER,
        disable=not is_shown,
        leave=False,
        mininterval=0.25,
        miniters=0,  # redraw by the clock alone, since a row may have any number of lines
        nrows=2,  # or tqdm hides the bar on a terminal that doesn't report its height
    ) as bar:
        for row, answer in answered(iter(rows), task):
            line = writer.line(output.progress.rows + 1, row, answer)
            output.add(row, line, failed="error" in answer)
            if "error" in answer and output.progress.failures <= _FAILURES_SHOWN:
                _tell(answer["error"])
            bar.set_description_str(f"{output.progress.rows:,}", refresh=False)
            bar.update(row.line - bar.n)


def _tell(news: str) -> None:
    tqdm.write(printable(news), file=sys.stderr)  # above the bar, if there is one
