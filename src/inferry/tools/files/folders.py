"""A folder of pictures, as rows that name them."""

import io
import json
import os
import tempfile
from pathlib import Path

_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff"}
_SUFFIXES |= {".heic", ".heif", ".avif"}  # these get an error, and aren't left out in silence


def listing(folder: Path) -> io.BufferedReader:
    """JSON Lines with each `file`, at any depth and in order. Hidden ones are left out."""
    with tempfile.TemporaryFile("w") as rows:
        for file in sorted(folder.rglob("*")):
            is_hidden = any(part.startswith(".") for part in file.relative_to(folder).parts)
            if file.suffix.lower() in _SUFFIXES and not is_hidden:
                print(json.dumps({"file": str(file)}), file=rows)
        rows.seek(0)
        return os.fdopen(os.dup(rows.fileno()), "rb")
