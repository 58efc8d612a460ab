"""The cells of an .xlsx that calamine reads otherwise than a spreadsheet shows them."""

import posixpath
import re
import zipfile
from collections import defaultdict
from decimal import Decimal
from typing import IO
from xml.etree.ElementTree import Element, fromstring, iterparse

# By row and column, from 0. None stands for a formula whose result was never stored.
Corrections = dict[int, dict[int, str | None]]

_WORKBOOK, _RELATIONS, _STYLES = "xl/workbook.xml", "xl/_rels/workbook.xml.rels", "xl/styles.xml"
_FLOAT_DIGITS = 15
_WHOLE = re.compile(r"\d+(\.0+)?|\d\.\d+E\d\d?")  # Java and Google write 501.0 and 1.2345678E7
_PADDED = re.compile(r"0[0\\ -]*")  # as in 00000\-0000
_LETTERS = re.compile("[A-Z]+")


def corrections(stream: IO[bytes], sheet: str) -> Corrections:
    """Formulas with no result, and ids that have leading zeros or more digits than a float."""
    found: Corrections = defaultdict(dict)
    if not zipfile.is_zipfile(stream):
        return found
    archive, row = zipfile.ZipFile(stream), -1
    if not (part := _part_of(archive, sheet)):
        return found
    widths, unset = _padded_widths(archive), _unset_results(archive)
    for _, element in iterparse(archive.open(part)):
        if not element.tag.endswith("}row"):
            continue
        row, column = int(element.get("r", row + 2)) - 1, -1
        for cell in element:
            column = _column_of(cell, column + 1)
            value, kind = cell.findtext("{*}v"), cell.get("t", "n")
            width = widths.get(cell.get("s", "0"), 0)
            if (kind, value) in unset and cell.find("{*}f") is not None:
                found[row][column] = None
            elif kind == "n" and value and (digits := _digits(value, width)):
                found[row][column] = digits
        element.clear()
    return found


def _unset_results(archive: zipfile.ZipFile) -> set[tuple[str, str | None]]:
    """The types and values that programs store with a formula, in place of its result."""
    unset: set[tuple[str, str | None]] = {("n", None), ("n", ""), ("str", None)}
    settings = fromstring(archive.read(_WORKBOOK)).find("{*}calcPr")
    # XlsxWriter, which pandas uses, stores 0 and asks the spreadsheet to calculate on opening.
    if settings is not None and settings.get("fullCalcOnLoad") in ("1", "true"):
        unset.add(("n", "0"))
    return unset


def _digits(value: str, width: int) -> str | None:
    """Of a whole number that is padded to the width, or that is too long for a float."""
    if not width:
        return value if value.isdecimal() and len(value) > _FLOAT_DIGITS else None
    if not _WHOLE.fullmatch(value):
        return None
    whole, _, fraction = f"{Decimal(value):f}".partition(".")
    return None if fraction.strip("0") else whole.zfill(width)


def _part_of(archive: zipfile.ZipFile, sheet: str) -> str | None:
    """The sheet's file in the archive. An .ods or .xlsb has no such XML."""
    names = set(archive.namelist())
    if not names >= {_WORKBOOK, _RELATIONS}:
        return None
    targets = {x.get("Id"): x.get("Target", "") for x in fromstring(archive.read(_RELATIONS))}
    parts = (
        posixpath.join("/xl", targets.get(value, "")).lstrip("/")
        for entry in fromstring(archive.read(_WORKBOOK)).iterfind("{*}sheets/{*}sheet")
        for key, value in entry.items()
        if entry.get("name") == sheet and key.endswith("}id")
    )
    return next((part for part in parts if part in names), None)


def _padded_widths(archive: zipfile.ZipFile) -> dict[str, int]:
    """For each style whose number format is zeros, as a postcode's is, how many it has."""
    if _STYLES not in archive.namelist():
        return {}
    styles = fromstring(archive.read(_STYLES))
    zeros = {
        each.get("numFmtId"): code.count("0")
        for each in styles.iterfind("{*}numFmts/{*}numFmt")
        if _PADDED.fullmatch(code := each.get("formatCode", ""))
    }
    formats = (each.get("numFmtId") for each in styles.iterfind("{*}cellXfs/{*}xf"))
    return {str(style): zeros[each] for style, each in enumerate(formats) if each in zeros}


def _column_of(cell: Element, usual: int) -> int:
    if not (letters := _LETTERS.match(cell.get("r", ""))):
        return usual
    number = 0
    for letter in letters[0]:
        number = number * 26 + ord(letter) - ord("A") + 1
    return number - 1
