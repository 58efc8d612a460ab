"""What has been found wrong, or worth knowing, about one model's config, and on which line."""

from collections.abc import Mapping
from typing import NamedTuple

from inferry.core.errors import LoadError


class Finding(NamedTuple):
    is_error: bool
    place: str  # a file, and a line if there is one
    text: str  # the cause, then the mend

    def __str__(self) -> str:
        return f"{self.place}: {self.text}" if self.place else self.text


class ConfigError(LoadError):
    def __init__(self, findings: list[Finding]) -> None:
        super().__init__("\n".join(map(str, findings)))
        self.findings = findings


class Report:
    """A field is named by its path, as in `input[1].dims`."""

    def __init__(self, source: object) -> None:
        self.source = str(source)
        self.findings: list[Finding] = []
        self.ignored: dict[str, None] = {}  # what a model may have needed in order to load
        self._lines: dict[str, int] = {}

    def locate(self, lines: Mapping[str, int]) -> None:
        self._lines = {_plain(path): line for path, line in lines.items()}

    def has(self, field: str) -> bool:
        return _plain(field) in self._lines

    def error(self, field: str, text: str) -> None:
        self.add(Finding(True, self._place(field), text))

    def note(self, field: str, text: str) -> None:
        self.add(Finding(False, self._place(field), text))

    def ignore(self, field: str, name: str, advice: str = "") -> None:
        """Notes a setting that has no effect."""
        self.note(field, f"{name} is accepted, and has no effect. {advice}".rstrip())
        self.ignored[name.removeprefix("The parameter ")] = None

    def add(self, finding: Finding) -> None:
        if finding not in self.findings:
            self.findings.append(finding)

    def raise_errors(self) -> None:
        if errors := [finding for finding in self.findings if finding.is_error]:
            raise ConfigError(errors)

    def _place(self, field: str) -> str:
        """A field that the file leaves out is placed at what would hold it."""
        field = _plain(field)
        while field and field not in self._lines:
            field = field.rpartition(".")[0]
        return f"{self.source}:{self._lines[field]}" if field else self.source


def _plain(path: str) -> str:
    """The text doesn't show whether a field may repeat, so a first one needs no index."""
    return path.replace("[0]", "")
