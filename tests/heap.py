"""What this process has allocated and not freed, by glibc's count."""

import ctypes
import gc


class _Mallinfo2(ctypes.Structure):
    _NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple((name, ctypes.c_size_t) for name in _NAMES.split())


def allocated_bytes():
    gc.collect()
    read = ctypes.CDLL(None).mallinfo2
    read.restype = _Mallinfo2
    heap = read()
    return heap.uordblks + heap.hblkhd
