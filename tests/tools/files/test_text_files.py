"""Reading and writing CSV, JSON Lines and lines."""

import bz2
import csv
import io
import json
import lzma

import pytest
from file_jobs import CLEAN, SEMICOLONS, TEXTS
from hypothesis import given
from hypothesis import strategies as st

from inferry.core import limits
from inferry.core.errors import InvalidRequestError
from inferry.tools.files.row import FileLayout, Quoting, Row
from inferry.tools.files.rows import read_rows
from inferry.tools.files.writing import writer_for


def read(content, name="in.csv", column="review", **layout):
    content = content.encode() if isinstance(content, str) else content
    return list(
        read_rows(io.BufferedReader(io.BytesIO(content)), name, FileLayout(None, column, **layout))
    )


@pytest.mark.parametrize(
    "saved",
    [
        *(CLEAN.encode(each) for each in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be")),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("id,review", " ID , Review "),
        CLEAN.replace("\n3", "\n,\n\nid,review\n3") + ",\n\x1a",
        CLEAN.replace("\n3", "\nID,Review,\n3"),
        f"Review\nExported on Monday, by hand\n\n{CLEAN}",
        SEMICOLONS,
        f"sep=;\n{SEMICOLONS}",
        f"Reviews, all;\n;\n{SEMICOLONS}",
        'Review\nthe ferry, late; again\n"a ""boat""\nof 渡船"\ncafé',
    ],
)
def test_a_table_is_read_however_it_was_saved(saved):
    assert [(row.text, row.fault) for row in read(saved)] == [(text, "") for text in TEXTS]


CELLS = st.text('ab ,;\t|"\n=船', min_size=1).map(str.strip).filter(bool)


@given(st.lists(st.tuples(CELLS, CELLS), max_size=60), st.sampled_from(",;\t|"))
def test_what_pythons_csv_writes_is_read_back(rows, delimiter):
    saved, quoting = io.StringIO(), Quoting.csv if delimiter == "\t" else None
    csv.writer(saved, delimiter=delimiter).writerows([("id", "review"), *rows])
    assert [tuple(row.fields.values()) for row in read(saved.getvalue(), quoting=quoting)] == rows


@given(st.binary(), st.sampled_from(["in.csv", "in.jsonl", "in.txt"]))
def test_any_bytes_give_rows_that_can_be_written_or_a_message(content, name):
    try:
        rows = read(b"text\n" + content, name, None)
    except InvalidRequestError:
        return
    lines = [writer_for(None, [], []).line(1, row, {}) for row in rows]
    assert [json.loads(line)["input"] for line in lines] == [row.fields for row in rows]


def test_a_value_is_not_taken_for_the_header():
    with pytest.raises(InvalidRequestError, match="It has 'kind', 'body'"):
        read("kind,body\nimage,a\ntext,b\nimage,c\n", column=None)
    assert [row.text for row in read("text\na\ntext\n", column=None)] == ["a", "text"]


@pytest.mark.parametrize(
    "saved",
    [
        "id,kind,review\nMarch\n1,review,a\n2,mail,b\n3,mail,c\n",
        "id,review\nMarch\n1,a\nid,review\n2,b\n3,c\n",
    ],
)
def test_a_heading_below_the_header_loses_no_rows(saved):
    assert [row.text for row in read(saved)] == ["", "a", "b", "c"]


def test_a_repeated_name_doesnt_take_another_columns():
    [row] = read("note,note,note_2,review\n1,2,3,a")
    assert row.fields == {"note": "1", "note_3": "2", "note_2": "3", "review": "a"}


@pytest.mark.parametrize("form", ["{}", "[{}]"])
def test_nan_in_json_is_a_missing_value(form):
    text = 'NaN, "NaN" \\'
    [row] = read(form.format(json.dumps({"review": text, "n": float("nan")})), "in.json")
    assert (row.fields, row.fault) == ({"review": text, "n": None}, "")


@pytest.mark.parametrize("name", ["in.xls", "in.parquet"])
def test_a_page_under_a_tables_name_isnt_answered_line_by_line(name):
    with pytest.raises(InvalidRequestError, match="despite its name"):
        read("<html>\n<table>", name, column=None)
    assert [row.text for row in read(CLEAN, name)] == TEXTS


def test_a_bad_row_spoils_no_other():
    long = b"x" * (limits.ROW_CHARACTERS + 5)
    table = b'id,review\n1,"open\n2,b\n3,too,many\n4,caf\xe9\n5,%b\n6,"c"\n' % long
    lines = b'{"Review": "b"}\n{"review": \n{"review": 5}\n{"other": "x"}\n[1]\n"c"'
    for rows, expected in (
        (read(table), ["quotation mark", "b", "3 cells", "isn't UTF-8", "limit", "c"]),
        (read(lines, "in.jsonl"), ["b", "isn't JSON", "no string", "no column", "object", "c"]),
    ):
        for row, words in zip(rows, expected, strict=True):
            assert words in row.fault if len(words) > 1 else (row.text, row.fault) == (words, "")


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("Title\nid;body\n1;a", "in.csv", "Line 2 has no column 'review'. It has 'id', 'body'"),
        ("Review,REVIEW\na,b", "in.csv", "2 columns named"),
        ('{\n"rows": [{"review": "a"}]}', "in.json", "one JSON object"),
        ('[{"review": "a"}, {"rev', "in.json", "not a JSON list"),
        ("id,body\n" + '1,"a, b\nc"\n' * 30, "in.csv", "Line 1 has no column 'review'"),
        (b"\x1f\x8b", "in.csv.gz", "compressed"),
        (bz2.compress(b"a"), "in.csv.bz2", "bzcat"),
        (lzma.compress(b"a"), "in.csv.xz", "xzcat"),
        ("id,review\n1,a\nreview,id\nb,2", "in.csv", "Line 3 repeats the header"),
    ],
)
def test_a_file_that_cannot_be_read_is_told_why(content, name, message):
    with pytest.raises(InvalidRequestError, match=message):
        read(content, name)


@pytest.mark.parametrize(
    ("content", "name"),
    [
        ('id\treview\n1\ta\n2\t"b\n3\tc\n4\td"\n5\te\n', "in.tsv"),
        ('id,review\n1,a\n2,"b\n3,c\n4,d"\n5,e\n', "in.csv"),
        ('review\na\n"b\nc\nd"\ne\n', "in.tsv"),
    ],
)
def test_lines_that_may_be_one_row_or_several_are_settled_by_a_flag(content, name):
    with pytest.raises(InvalidRequestError, match=r"line 3 and closes on line 5.*--quoting none"):
        read(content, name)
    texts = [row.text for row in read(content, name, quoting=Quoting.none)]
    assert texts == ["a", '"b', "c", 'd"', "e"]
    assert len(read(content, name, quoting=Quoting.csv)) == 3


@pytest.mark.parametrize("delimiter", "\t;")
def test_a_cell_may_begin_with_a_quotation(delimiter):
    said = '"Never again," she said.'
    rows = read(f"id{delimiter}review\n1{delimiter}{said}\n2{delimiter}b\n")
    assert [(row.text, row.fault) for row in rows] == [(said, ""), ("b", "")]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("indent", "lines"), [(None, [1, 1, 1]), (2, [2, 5, 8])])
def test_a_json_list_gives_a_row_for_each_element(indent, lines, encoding):
    saved = json.dumps([{"review": text} for text in TEXTS], indent=indent, ensure_ascii=False)
    rows = read(saved.encode(encoding), "rows.json")
    assert [(row.line, row.text) for row in rows] == list(zip(lines, TEXTS, strict=True))


@pytest.mark.parametrize("encoding", ["gb18030", "utf-16-le"])
def test_another_encoding_is_read_once_it_is_named(encoding):
    saved = CLEAN.replace("id,", "号,").encode(encoding)
    assert [row.text for row in read(saved, encoding=encoding)] == TEXTS
    with pytest.raises(InvalidRequestError, match="--encoding"):
        read(saved)


@given(st.text('=+-@ \t\r\n;,"a(', min_size=1))
def test_no_text_becomes_a_formula(tmp_path_factory, text):
    writer = writer_for(tmp_path_factory.getbasetemp() / "out.csv", [text, "b"], ["output"])
    saved = writer.opening() + writer.line(
        1, Row(1, {text: text, "b": "-1.5"}, ""), {"output": text}
    )
    for delimiter in ",;\t":
        table = list(csv.reader(io.StringIO(saved.decode("utf-8-sig"), ""), delimiter=delimiter))
        cells = [cell.strip() for row in table for cell in row if cell != "-1.5"]
        assert not any(cell.startswith(tuple("=+-@")) for cell in cells)
