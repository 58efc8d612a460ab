"""Messages between a parent and one worker, who speak in turns.

A message lies in a shared memory file, and a pipe only announces it, so a send never blocks. The
file has no name: the system frees it when both processes have gone, however they went.
"""

import os
import pickle
import tempfile
from array import array
from typing import Any, NamedTuple

from inferry.batching.pickling import Classes, Codec

_KEPT_BYTES = 64 << 20  # a file that has grown past this is emptied after use


def new_memory_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("inferry-worker")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class Channel(NamedTuple):
    reading: int
    writing: int
    memory: int

    def send(self, message: object, codec: Codec) -> Classes:
        """Returns the classes that went with it."""
        # Arrays are written from where they lie, without passing through the pickle.
        buffers: list[pickle.PickleBuffer] = []
        pickled, classes = codec.dumps(message, buffers.append)
        parts = [memoryview(pickled), *(buffer.raw() for buffer in buffers)]
        offset = 0
        for part in (memoryview(array("q", map(len, parts))).cast("B"), *parts):
            while part:
                written = os.pwrite(self.memory, part, offset)
                part, offset = part[written:], offset + written
        os.write(self.writing, len(parts).to_bytes(8, "little"))
        return classes

    def receive(self, codec: Codec) -> Any:
        """Raises `HangUpError` if the other side has gone."""
        count = int.from_bytes(os.read(self.reading, 8), "little")
        if not count:
            raise HangUpError
        offset = 8 * count
        parts = [bytearray(size) for size in array("q", os.pread(self.memory, offset, 0))]
        for part in [memoryview(each) for each in parts]:
            while part:
                read = os.preadv(self.memory, [part], offset)
                part, offset = part[read:], offset + read
        if offset > _KEPT_BYTES:
            os.ftruncate(self.memory, 0)
        return codec.loads(parts[0], parts[1:])

    def close(self) -> None:
        for descriptor in self:
            os.close(descriptor)


class HangUpError(Exception):
    pass


# Where a worker finds its end.
WORKER_CHANNEL = Channel(3, 4, 5)
