"""`inferry run` with `--input`."""

import io
import json
import os
import sys
import threading
from collections.abc import Callable
from contextlib import closing
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

from tqdm import tqdm

from inferry.core.bodies import Json
from inferry.core.errors import InvalidRequestError, missing_extra, printable
from inferry.core.model import Capability
from inferry.tools.files.folders import folder_layout, listing
from inferry.tools.files.job import answered
from inferry.tools.files.output import OutputFile, is_parquet, open_output
from inferry.tools.files.row import FileLayout, Rows
from inferry.tools.files.rows import read_rows
from inferry.tools.files.tasks import RowTask, TaskOptions, task_for
from inferry.tools.files.writing import DELIMITERS, Writer, writer_for

_FAILURES_SHOWN = 5
_BAR = "{percentage:3.0f}%|{bar}| {desc} rows [{elapsed}<{remaining}]"
_COUNTER = "{desc} rows [{elapsed}]"  # for a pipe, whose length isn't known

# tqdm's own lock is a semaphore, which Python may report as leaked after an interrupted run.
tqdm.set_lock(threading.RLock())


def run_file(
    load: Callable[[], Capability],
    question: TaskOptions,
    settings: Json,
    source: Path,
    target: Path | None,
    layout: FileLayout,
    *,
    overwrites: bool,
) -> None:
    """The files are looked at first, since the model may take long to load.

    `settings` are those of the model that an answer depends on, with its name as `model`.
    """
    name = "Standard input" if str(source) == "-" else str(source)
    load = cache(load)  # a folder needs the model sooner: it decides which files count
    if source.is_dir():
        layout = folder_layout(layout)
    stream = listing(source, load()) if source.is_dir() else _open(source, target)
    rows = read_rows(stream, name, layout)
    _check(rows, question, target)
    for note in rows.notes:
        _tell(note)
    job = {
        **settings,
        **question.terms(),
        "schema": question.schema and json.dumps(question.schema),  # the order of fields counts
        "template": layout.template and layout.template.source,
        "column": layout.column,
        "sheet": rows.sheet,
        "header": rows.columns or ["text"],
    }
    with open_output(target, job, overwrites=overwrites) as output, closing(load()) as model:
        task, writer, complete = _plan(rows, model, settings["model"], question, target, output)
        output.resume(iter(rows), writer.opening())
        if output.progress.rows:
            _tell(f"Resuming after row {output.progress.rows}.")
        try:
            _work(rows, task, writer, output, is_on_screen=not target and sys.stdout.isatty())
            complete()
        except KeyboardInterrupt:
            output.save()
            command = "The same command without --overwrite" if overwrites else "The same command"
            _tell(f"Interrupted. {command} resumes." if target else "Interrupted.")
            os._exit(130)  # the model's threads are in the middle of rows that no one will read
    done = output.progress
    _tell(f"{done.rows} row(s), of which {done.failures} failed.")
    if done.failures == done.rows:
        raise InvalidRequestError("No row was answered." if done.rows else f"{name} has no rows.")


def _open(source: Path, target: Path | None) -> io.BufferedReader:
    # Not `sys.stdin`, which Python can't close at its exit while a thread waits on it.
    stream = open(os.dup(0) if str(source) == "-" else source, "rb")  # noqa: SIM115, PTH123
    if target and target.is_file() and os.path.samestat(os.fstat(stream.fileno()), target.stat()):
        raise InvalidRequestError("The output would replace the input. Name another file.")
    return stream


def _check(rows: Rows, question: TaskOptions, target: Path | None) -> None:
    if rows.kind == "batch":
        question.refuse_others("in a batch, each of whose requests has its own options")
        if is_parquet(target) or (target and target.suffix.lower() in DELIMITERS):
            raise InvalidRequestError("A batch's answers are JSON Lines. Name a .jsonl --output.")
    if is_parquet(target) and not find_spec("pyarrow"):
        raise missing_extra("Writing Parquet", "tables")


def _plan(
    rows: Rows,
    model: Capability,
    name: str,
    question: TaskOptions,
    target: Path | None,
    output: OutputFile,
) -> tuple[RowTask, Writer, Callable[[], None]]:
    """What answers the rows, what writes the answers, and what completes the output."""
    if rows.kind == "batch":
        from inferry.tools.files.batch import BatchWriter, batch_task  # with the whole server

        _tell(f"This is a batch of requests. {name} answers them, whichever model they name.")
        return batch_task(model, name), BatchWriter(), output.complete
    task = task_for(model, question, has_chats=rows.kind == "chats")
    if target and is_parquet(target):
        from inferry.tools.files.parquet_output import ParquetWriter

        writer = ParquetWriter(rows, task.schema)
        return task, writer, partial(output.complete_as, target, writer.convert)
    return task, writer_for(target, rows.columns, [*task.schema["properties"]]), output.complete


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
            write = partial(writer.line, output.progress.rows + 1, row)
            try:
                line = write(answer)
            except InvalidRequestError as error:  # the format can't hold it
                line = write(answer := {"error": f"{row.place}: {error}"})
            output.add(row, line, failed="error" in answer)
            if "error" in answer and output.progress.failures <= _FAILURES_SHOWN:
                _tell(answer["error"])
            bar.set_description_str(f"{output.progress.rows:,}", refresh=False)
            bar.update(row.line - bar.n)


def _tell(news: str) -> None:
    tqdm.write(printable(news), file=sys.stderr)  # above the bar, if there is one
