"""Messages between a parent and one worker, who speak in turns.

A message is pickled into a shared memory file, and the frame on the socket holds only the sizes of
its parts. The file has no name: the system frees it when both processes have gone.
"""

import os
import pickle
import tempfile
import weakref
from typing import Any

from inferry.batching.pickling import Classes, Codec
from inferry.core.frames import LISTS, BlockingLink

_KEPT_BYTES = 64 << 20  # a file that has grown past this is emptied after use


def new_memory_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("inferry-worker")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class Channel:
    def __init__(self, end: int, memory: int, codec: Codec) -> None:
        self.link, self.memory, self.codec = BlockingLink(LISTS, end), memory, codec
        _channels.add(self)

    def send(self, message: object) -> Classes:
        """Returns the classes that went with it."""
        # Arrays are written from where they lie, without passing through the pickle.
        buffers: list[pickle.PickleBuffer] = []
        pickled, classes = self.codec.dumps(message, buffers.append)
        parts = [memoryview(pickled), *(buffer.raw() for buffer in buffers)]
        offset = 0
        for part in parts:
            while part:
                written = os.pwrite(self.memory, part, offset)
                part, offset = part[written:], offset + written
        self.link.send([len(part) for part in parts])
        return classes

    def receive(self) -> Any:
        """Raises `BrokenPipeError` if the other side has gone."""
        if (sizes := self.link.receive()) is None:
            raise BrokenPipeError
        parts, offset = [bytearray(size) for size in sizes], 0
        for part in [memoryview(each) for each in parts]:
            while part:
                read = os.preadv(self.memory, [part], offset)
                part, offset = part[read:], offset + read
        if offset > _KEPT_BYTES:
            os.ftruncate(self.memory, 0)
        return self.codec.loads(parts[0], parts[1:])

    def close(self) -> None:
        if self.link.end >= 0:
            self.link.close()
            os.close(self.memory)


def _close_all() -> None:
    """A forked child, of either side, has no hold on the sockets or the shared memory."""
    for channel in _channels:
        channel.close()


_channels = weakref.WeakSet[Channel]()
os.register_at_fork(after_in_child=_close_all)
