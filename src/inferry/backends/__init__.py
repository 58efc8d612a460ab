"""Other runtimes, a file each. The names here are what another package needs to add one."""

from inferry.backends.base import Backend, Options
from inferry.backends.catalog import Entry
from inferry.backends.formats import Format, ModelFile
from inferry.core.tensors import TensorSpec

__all__ = ["Backend", "Entry", "Format", "ModelFile", "Options", "TensorSpec"]
