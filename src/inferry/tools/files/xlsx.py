"""The cells of an .xlsx that calamine reads otherwise than a spreadsheet shows them."""

import posixpath
import re
import zipfile
from collections import defaultdict
from typing import IO
from xml.etree.ElementTree import Element, fromstring, iterparse

# By row and column, from 0. None stands for a formula whose result was never stored.
Corrections = dict[int, dict[int, str | None]]

_WORKBOOK, _RELATIONS, _STYLES = "xl/workbook.xml", "xl/_rels/workbook.xml.rels", "xl/styles.xml"
_FLOAT_DIGITS = 15
_LETTERS = re.compile("[A-Z]+")


def corrections(stream: IO[bytes], sheet: str) -> Corrections:
    """Formulas with no result, and ids that have leading zeros or more digits than a float."""
    found: Corrections = defaultdict(dict)
    if not zipfile.is_zipfile(stream):
        return found
    archive, row = zipfile.ZipFile(stream), -1
    if not (part := _part_of(archive, sheet)):
        return found
    widths = _padded_widths(archive)
    for _, element in iterparse(archive.open(part)):
        if not element.tag.endswith("}row"):
            continue
        row, column = int(element.get("r", row + 2)) - 1, -1
        for cell in element:
            column = _column_of(cell, column + 1)
            value, kind = cell.findtext("{*}v") or "", cell.get("t", "n")
            width = widths.get(cell.get("s", "0"), 0)
            if not value and kind == "n" and cell.find("{*}f") is not None:
                found[row][column] = None
            elif kind == "n" and value.isdecimal() and (width or len(value) > _FLOAT_DIGITS):
                found[row][column] = value.zfill(width)
        element.clear()
    return found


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
    """For each style whose number format is all zeros, as a postcode's is, how many it has."""
    if _STYLES not in archive.namelist():
        return {}
    styles = fromstring(archive.read(_STYLES))
    zeros = {
        each.get("numFmtId"): len(code)
        for each in styles.iterfind("{*}numFmts/{*}numFmt")
        if re.fullmatch("0+", code := each.get("formatCode", ""))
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
