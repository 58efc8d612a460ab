"""The files that a Python model was loaded from, which a replacement worker must find unchanged."""

from pathlib import Path

from inferry.core.errors import ChangedFileError
from inferry.core.files import children, digest, first_changed, stamps


class Sources:
    """Make it before the load, and call `settle` after.

    They are the version's files, and the modules beside the config. Code is compared by its text,
    so an edit can be undone.
    """

    def __init__(self, version_folder: Path) -> None:
        shared = [
            path
            for path in children(version_folder.parent)
            if path.suffix == ".py" or (path / "__init__.py").exists()
        ]
        found = stamps([version_folder, *shared])
        self._code = {path: digest(path) for path in found if path.suffix == ".py"}
        self._data = {path: x for path, x in found.items() if path.suffix not in (".py", ".log")}

    def settle(self) -> None:
        """A file that the load has written is the model's own, and no source."""
        now = stamps(self._data)
        self._data = {path: stamp for path, stamp in self._data.items() if now.get(path) == stamp}

    def check(self) -> None:
        edited = (path for path, content in self._code.items() if digest(path) != content)
        if changed := next(edited, None) or first_changed(self._data):
            raise ChangedFileError(changed)
