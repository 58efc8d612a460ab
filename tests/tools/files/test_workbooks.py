"""Workbooks, as people save them."""

import sys
import zipfile
from datetime import date, datetime, time, timedelta

import openpyxl
import pytest
from file_jobs import rows_in, run
from skips import need_wheels

from inferry.core import limits
from inferry.core.errors import InvalidRequestError

SHEET = "xl/worksheets/sheet1.xml"


@pytest.fixture(autouse=True)
def _calamine():
    need_wheels("calamine")


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return book


def save(book, folder, *edits):
    """The edits are to the first sheet's XML, for what openpyxl can't write."""
    book.save(folder / "draft.xlsx")
    with (
        zipfile.ZipFile(folder / "draft.xlsx") as draft,
        zipfile.ZipFile(folder / "in.xlsx", "w", zipfile.ZIP_DEFLATED) as edited,
    ):
        for name in draft.namelist():
            content = draft.read(name).decode()
            for old, new in edits if name == SHEET else ():
                assert old in content
                content = content.replace(old, new)
            edited.writestr(name, content)
    return folder / "in.xlsx"


def test_a_cell_reads_as_a_spreadsheet_shows_it(tmp_path):
    cells = {
        "1001": 1001.0,
        "12000000000000000": 1.2e16,
        "1234567890123456789": 77,
        "00501": 501,
        "007": "007",
        "0.3": 0.25,
        "0.00001": 1e-5,
        "-3": -3,
        "0": 0,
        "2024-02-29": date(2024, 2, 29),
        "2024-02-29 13:05:00": datetime(2024, 2, 29, 13, 5),
        "13:05:00": time(13, 5),
        "26:30:00": timedelta(hours=26.5),
        "FALSE": False,
        "a\nb": " a_x000D_\nb ",
        "42": "=6*7",
    }
    book = workbook(only=[["text"], *([each] for each in cells.values())])
    book["only"]["A5"].number_format = "00000"
    edits = [("<v>77<", "<v>1234567890123456789<"), ("<v>0.25<", "<v>0.30000000000000004<")]
    file = save(book, tmp_path, *edits, ("</f><v />", "</f><v>42</v>"))
    assert [row.text for row in rows_in(file)] == [*cells]


@pytest.mark.parametrize(
    ("stored", "code", "text"),
    [
        ("501.0", "00000", "00501"),
        ("1.2345678E7", r"000\-00\-0000", "012345678"),
        ("501.5", "00000", "501.5"),
    ],
)
def test_leading_zeros_are_kept_however_the_number_is_stored(tmp_path, stored, code, text):
    book = workbook(only=[["text"], [77]])
    book["only"]["A2"].number_format = code
    [row] = rows_in(save(book, tmp_path, ("<v>77<", f"<v>{stored}<")))
    assert row.text == text


def test_the_zero_that_stands_in_for_a_formulas_result_is_no_result(tmp_path):
    book, zero = workbook(only=[["text"], ["=1-1"]]), ("</f><v />", "</f><v>0</v>")
    [row] = rows_in(save(book, tmp_path, zero))
    assert "never calculated" in row.fault
    book.calculation.fullCalcOnLoad = None  # as a spreadsheet saves it
    [row] = rows_in(save(book, tmp_path, zero))
    assert (row.text, row.fault) == ("0", "")


def test_a_heading_below_the_header_loses_no_page(tmp_path):
    header = ["id", "text"]
    book = workbook(only=[header, ["March"], [1, "a"], header, [2, "b"], [3, "c"]])
    assert [row.text for row in rows_in(save(book, tmp_path), "text")] == ["", "a", "b", "c"]


def test_scripts_in_the_working_folder_are_not_run(tmp_path, monkeypatch):
    (tmp_path / "random.py").write_text("raise ValueError")
    monkeypatch.chdir(tmp_path)
    [row] = rows_in(save(workbook(only=[["text"], ["a"]]), tmp_path))
    assert row.text == "a"


def test_titles_gaps_and_merged_cells_give_the_plain_table(tmp_path):
    rows = [
        [],
        [None, "Subject", "All of March"],
        [],
        [None, "Ticket", None, "Subject"],
        [None, "ID", "Customer"],
        [None, 1, "Acme", "Late"],
        [None, 2, None, "Cold", "a note"],
        [],
        [None, "ID", "Customer", "Subject"],
        [None, 3, None, "Lost"],
        [],
    ]
    book = workbook(March=rows)
    for merged in ("B4:C4", "D4:D5", "C6:C7", "B10:B11", "D10:D11"):
        book["March"].merge_cells(merged)
    assert [(row.place, row.fields) for row in rows_in(save(book, tmp_path), "subject")] == [
        ("Row 6", {"ID": "1", "Customer": "Acme", "Subject": "Late", "unnamed": ""}),
        ("Row 7", {"ID": "2", "Customer": "Acme", "Subject": "Cold", "unnamed": "a note"}),
        ("Row 10", {"ID": "3", "Customer": "", "Subject": "Lost", "unnamed": ""}),
    ]


def test_a_cell_without_a_value_fails_its_row_if_the_prompt_needs_it(tmp_path, llama):
    rows = [["a", "b", "c"], ["x", "y", "#N/A"], ["x", "#DIV/0!"], ["x", "=A4"], [None, "=A4"]]
    flags = ["--input", save(workbook(only=rows), tmp_path), "--max-tokens", 1]
    good, error, *formulas = run(llama, "{a} {b}", *flags)
    assert (good["input"]["c"], good["finish_reason"]) == ("#N/A", "length")
    assert error["error"] == "Row 3 has no value under 'b', but the error #DIV/0!."
    assert ["never calculated" in each["error"] for each in formulas] == [True, True]


def test_the_sheet_is_the_one_that_has_the_columns(tmp_path):
    book = workbook(
        Notes=[["Read me"]],
        Blank=[],
        Old=[["body"], ["old"]],
        May=[["id", "body", "title"], [1, "may", "a"]],
        June=[["id", "title"], [2, "b"]],
    )
    book["Old"].sheet_state = "hidden"
    file = save(book, tmp_path)
    assert [row.text for row in rows_in(file, "body")] == ["may"]
    assert [row.text for row in rows_in(file, "body", sheet="old")] == ["old"]
    for layout, message in (
        ({"column": "title"}, "'May', 'June' all have the columns. Name one with --sheet"),
        ({"column": "bdy"}, "sheet 'May', row 1 has no column 'bdy'. It has 'id', 'body'"),
        ({"sheet": "July"}, "no sheet 'July'. There are 'Notes'"),
    ):
        with pytest.raises(InvalidRequestError, match=message):
            rows_in(file, **layout)


def test_an_archive_that_unpacks_to_too_much_is_not_unpacked(tmp_path, monkeypatch):
    file = save(workbook(only=[["text"]]), tmp_path, ("<sheetData>", "<sheetData>" + " " * 10**7))
    monkeypatch.setattr(limits, "WORKBOOK_BYTES", 10**7)
    monkeypatch.delattr("subprocess.run")
    with pytest.raises(InvalidRequestError, match=r"unpacks to 100\d{5} bytes"):
        rows_in(file)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits a process's memory")
@pytest.mark.parametrize("corner", ["XFD1048576", "BZ1000000"])
def test_a_cell_far_from_the_rest_is_refused_and_crashes_nothing(tmp_path, monkeypatch, corner):
    monkeypatch.setattr(limits, "WORKBOOK_MEMORY_BYTES", 1 << 30)
    book = workbook(only=[["text"], ["a"]])
    book["only"][corner] = "b"
    with pytest.raises(InvalidRequestError, match="far from the rest"):
        rows_in(save(book, tmp_path))


def test_a_damaged_workbook_is_told_so(tmp_path):
    file = save(workbook(only=[["text"], ["a"]]), tmp_path)
    file.write_bytes(file.read_bytes()[:999])
    with pytest.raises(InvalidRequestError, match=r"in\.xlsx is no workbook, or a damaged one"):
        rows_in(file)


def test_flags_for_another_kind_of_file_are_refused(tmp_path):
    file = save(workbook(only=[["text"], ["a"]]), tmp_path)
    (table := tmp_path / "in.csv").write_text("text\na")
    for flags, message in (
        (["--input", file, "--quoting", "none"], "of no use"),
        (["--input", table, "--sheet", "a"], "--sheet is for a workbook"),
        (["--input", table, "--output", tmp_path / "out.xlsx"], "writes no workbook"),
    ):
        with pytest.raises(InvalidRequestError, match=message):
            run("no-such-model", *flags)
