"""Models for worker processes to import."""

import os
import signal
import threading
import time
from pathlib import Path

import inferry
from inferry.compat.service_streamer import ManagedModel


class Obedient:
    """Calls each item, and so does whatever a test wants done inside a worker."""

    def __init__(self, needs=None, device=None):
        if needs:
            with Path(f"{needs}.attempts").open("a") as attempts:
                print(time.monotonic(), file=attempts)
            Path(needs).read_text()
        self.device = device

    def predict(self, items):
        return [item(self) if callable(item) else item for item in items]


def pid(_):
    return os.getpid()


def crash(_):
    os.kill(os.getpid(), signal.SIGKILL)


def hang(_):
    time.sleep(600)


UNPICKLABLE = threading.Lock()


@inferry.batched(workers=1)
class Decorated:
    def __call__(self, items):
        with UNPICKLABLE:
            return [(item, os.getpid()) for item in items]


class Managed(ManagedModel):
    def init_model(self, prefix, suffix=""):
        self.form = f"{prefix}{{}}{suffix} on {self.gpu_id}={os.environ['CUDA_VISIBLE_DEVICES']}"

    def predict(self, batch):
        time.sleep(0.05)
        return list(map(self.form.format, batch))
