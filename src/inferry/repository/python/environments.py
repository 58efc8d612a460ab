"""`EXECUTION_ENV_PATH`: the virtual or conda environment in which a Python model runs."""

import json
import os
import subprocess
import sys
import tarfile
import threading
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

from inferry.core import limits
from inferry.core.errors import LoadError
from inferry.core.files import Stamp
from inferry.core.process import Interpreter
from inferry.core.scratch import ScratchFolder
from inferry.core.units import show_size
from inferry.repository.config import schema
from inferry.repository.config.report import ConfigError, Report
from inferry.repository.config.schema import Message

_PARAMETER, _MODEL_FOLDER = "EXECUTION_ENV_PATH", "$$TRITON_MODEL_DIRECTORY"
_OLDEST = {"Python": (3, 10), "numpy": (1, 23)}
_SETUP_SECONDS = 600
_BOOTSTRAP = Path(__file__).with_name("worker") / "bootstrap"
# These describe the server's own Python.
_NOT_INHERITED = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV", "CONDA_PREFIX")

# A conda environment has no bin/activate until it is packed.
_ACTIVATE = """
root=$1 python=$2 probe=$3
set --
if [ -f "$root/bin/activate" ]; then
    . "$root/bin/activate"
elif [ -d "$root/conda-meta" ]; then
    export CONDA_PREFIX=$root
    for script in "$root"/etc/conda/activate.d/*.sh; do [ -f "$script" ] && . "$script"; done
fi >&2
PATH=$root/bin:$PATH exec "$python" -c "$probe"
"""
_PROBE = """
import json, os, sys
del sys.path[0]
import numpy
versions = {"Python": sys.version.split()[0], "numpy": numpy.__version__}
print("\\n" + json.dumps([versions, dict(os.environ)]))
"""

_unpacked = WeakValueDictionary[tuple[int, Stamp], ScratchFolder]()
_unpacking = threading.Lock()


class Environment(NamedTuple):
    interpreter: Interpreter | None = None  # or else the server's own
    files: ScratchFolder | None = None  # an unpacked archive, which lasts as long as this does


def open_environment(config: Message, model_folder: Path, report: Report) -> Environment:
    if not (written := schema.parameters(config).get(_PARAMETER, "").strip()):
        return Environment()
    path = Path(written.replace(_MODEL_FOLDER, str(model_folder))).absolute()
    try:
        if not path.exists():
            raise LoadError(
                f"There is no such file or folder. A path that starts with {_MODEL_FOLDER}/ is "
                "looked for in the model's folder."
            )
        files = None if path.is_dir() else _unpack_once(path)
        return Environment(_activate(_root_in(files.path) if files else path), files)
    except (LoadError, OSError) as error:
        report.error("parameters", f"Can't use {path} as {_PARAMETER}. {error}")
        raise ConfigError([each for each in report.findings if each.is_error]) from None


def _unpack_once(archive: Path) -> ScratchFolder:
    """Models and versions that name the same archive share one copy."""
    status = archive.stat()
    key = status.st_dev, Stamp.of(status)
    with _unpacking:
        if (folder := _unpacked.get(key)) is None:
            folder = ScratchFolder()
            _unpack(archive, folder.path)
            _unpacked[key] = folder
        return folder


def _unpack(file: Path, folder: Path) -> None:
    try:
        with tarfile.open(file) as archive:
            archive.extraction_filter = getattr(tarfile, "tar_filter", None)  # since 3.10.12
            archive.extractall(folder, _within_limits(archive))
    except (tarfile.ReadError, EOFError, zlib.error):
        raise LoadError(
            "It isn't a whole tar archive. Make one with: conda pack --output env.tar.gz"
        ) from None
    except tarfile.TarError as error:
        raise LoadError(f"It can't be unpacked: {error}.") from None
    root = _root_in(folder)
    if (mend_prefixes := root / "bin/conda-unpack").exists():
        _run("conda-unpack failed", _python_in(root), mend_prefixes)


def _within_limits(archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    size = 0
    for count, member in enumerate(archive, 1):
        size += member.size
        if count > limits.ENVIRONMENT_FILES or size > limits.ENVIRONMENT_BYTES:
            raise LoadError(
                f"It is over the limit of {limits.ENVIRONMENT_FILES:,} files and "
                f"{show_size(limits.ENVIRONMENT_BYTES)}. Unpack it, and name the folder."
            )
        yield member


def _root_in(unpacked: Path) -> Path:
    """`tar czf env.tar.gz env` puts everything in one folder, and conda-pack doesn't."""
    inner = [path.parent for path in unpacked.glob("*/bin")]
    return inner[0] if len(inner) == 1 and not (unpacked / "bin").exists() else unpacked


def _python_in(root: Path) -> Path:
    python = root / "bin/python"
    if python.is_symlink() and not python.exists():
        raise LoadError(
            f"Its bin/python is a link to {python.resolve()}, which this machine lacks. Install "
            "that, or use conda-pack, whose archives hold their Python."
        )
    if not python.exists():
        raise LoadError("It has no bin/python. Name a virtual environment, or a conda one.")
    return python


def _activate(root: Path) -> Interpreter:
    """Runs its activation scripts once. Each worker then starts with the variables they set."""
    python = _python_in(root)
    command = ("bash", "-c", _ACTIVATE, "activate", root, python, _PROBE)
    printed = _run("Its Python must start, and have numpy", *command)
    try:
        versions, variables = json.loads(printed.rstrip().rpartition("\n")[2])
    except ValueError:
        raise LoadError("Its bin/activate ends the shell, or bin/python is no Python.") from None
    for name, oldest in _OLDEST.items():
        if tuple(map(int, versions[name].split(".")[:2])) < oldest:
            raise LoadError(
                f"It has {name} {versions[name]}. Build it again with {oldest[0]}.{oldest[1]} or "
                "later."
            )
    folders = filter(None, [str(_BOOTSTRAP), variables.get("PYTHONPATH")])
    return Interpreter(str(python), variables | {"PYTHONPATH": os.pathsep.join(folders)})


def _run(complaint: str, *command: str | Path) -> str:
    try:
        ended = subprocess.run(
            command,
            env=_own_variables(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding=sys.getfilesystemencoding(),
            errors="replace",
            timeout=_SETUP_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise LoadError(f"{complaint}: no end after {_SETUP_SECONDS} s.") from None
    if ended.returncode:
        last_line = ended.stderr.strip().rpartition("\n")[2]
        raise LoadError(f"{complaint}: {last_line or f'exit status {ended.returncode}'}.")
    return ended.stdout


def _own_variables() -> Mapping[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
    return inherited | {"PYTHONNOUSERSITE": "1", "PYTHONDONTWRITEBYTECODE": "1"}
