"""A folder of pictures or recordings, as rows that name them."""

import io
import json
import os
import tempfile
from pathlib import Path

from inferry.core.errors import InvalidRequestError
from inferry.core.model import Capability
from inferry.tasks.speech.recognition import SpeechRecognition
from inferry.tasks.tokenizer import check_unicode
from inferry.tasks.vision import ImageTask
from inferry.tools.files.row import FileFormat, FileLayout

# Some of these can't be read. They get an error, and aren't left out in silence.
_IMAGES = ".jpg .jpeg .jfif .png .webp .gif .bmp .tif .tiff .heic .heif .avif"
_SOUNDS = ".wav .aif .aiff .mp3 .flac .ogg .oga .opus .aac .m4a .mp4 .mov .webm .mkv .wma .amr"


def folder_layout(given: FileLayout) -> FileLayout:
    """That of a `listing`."""
    if given.template or given.sheet:
        raise InvalidRequestError("A folder has no columns for a template, and no --sheet.")
    return FileLayout(FileFormat.jsonl, "file")


def listing(folder: Path, model: Capability) -> io.BufferedReader:
    """JSON Lines with each `file` for the model, at any depth and in order, but no hidden one."""
    if not isinstance(model, ImageTask | SpeechRecognition):
        raise InvalidRequestError(f"{folder} is a folder, and this model reads rows of a file.")
    suffixes = (_IMAGES if isinstance(model, ImageTask) else _SOUNDS).split()
    with tempfile.TemporaryFile("w") as rows:
        for file in sorted(folder.rglob("*")):
            is_hidden = any(part.startswith(".") for part in file.relative_to(folder).parts)
            if file.suffix.lower() in suffixes and not is_hidden and not file.is_dir():
                print(json.dumps({"file": check_unicode(str(file), f"The name {file}")}), file=rows)
        rows.seek(0)
        return os.fdopen(os.dup(rows.fileno()), "rb")
