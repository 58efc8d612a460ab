"""Folders, as cameras, archives and file managers leave them."""

import json
import os
import sys
from unittest.mock import Mock

import pytest
from file_jobs import run

from inferry.core.errors import InvalidRequestError
from inferry.tasks.vision import ImageTask
from inferry.tools.files.folders import listing


def test_only_the_pictures_are_listed(tmp_path):
    for name in ("A.JPG", "Thumbs.db", "__MACOSX/._A.JPG", "album.jpg/é b.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    with listing(tmp_path, Mock(ImageTask)) as lines:
        files = [json.loads(line)["file"] for line in lines]
    assert files == [f"{tmp_path}/A.JPG", f"{tmp_path}/album.jpg/é b.png"]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow no such name")
def test_a_name_in_another_locales_bytes_is_refused(tmp_path):
    (tmp_path / os.fsdecode(b"caf\xe9.png")).touch()
    with pytest.raises(InvalidRequestError, match=r"caf.\.png is not valid Unicode"):
        listing(tmp_path, Mock(ImageTask))


def test_a_folder_takes_no_template(tmp_path):
    with pytest.raises(InvalidRequestError, match="no columns for a template"):
        run("no-such-model", "{file}", "--input", tmp_path)
