"""What the tests of `inferry run --input` share."""

import json
import time

from click.testing import CliRunner
from support import wait_until

from inferry.cli import app
from inferry.tools.files.row import FileLayout
from inferry.tools.files.rows import read_rows
from inferry.tools.files.template import Template

TEXTS = ["the ferry, late; again", 'a "boat"\nof 渡船', "café"]
CLEAN = 'id,review\n1,"the ferry, late; again"\n2,"a ""boat""\nof 渡船"\n3,café\n'
SEMICOLONS = 'id;review\n1;"the ferry, late; again"\n2;"a ""boat""\nof 渡船"\n3;café\n'


def printed(*arguments):
    """In this process, which saves a second each time."""
    result = CliRunner().invoke(app, ["run", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def run(*arguments):
    return [json.loads(line) for line in printed(*arguments).split("\n") if line]


def feed_until_saved(process, lines, ledger):
    """Never the last line, so that the run stays unfinished."""
    unsent = iter(lines[:-1])
    print(next(unsent), file=process.stdin, flush=True)
    wait_until(ledger.exists)
    while not json.loads(ledger.read_text())["rows"]:
        print(next(unsent), file=process.stdin, flush=True)
        time.sleep(0.1)


def rows_in(file, column=None, template=None, **layout):
    layout = FileLayout(None, column, template=template and Template(template), **layout)
    with file.open("rb") as stream:
        rows = read_rows(stream, file.name, layout)
        return list(rows)
