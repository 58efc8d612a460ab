"""Helpers for tests that wait, or that start a server."""

import re
import subprocess
import sys
import time
from contextlib import contextmanager

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from inferry.tasks.loading import capability_of

INFERRY = [sys.executable, "-m", "inferry"]


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.005)
    return result


def reading(generator, name):
    return next(each.value for each in capability_of(generator).readings() if each.name == name)


class Served:
    def __init__(self, process):
        self.process = process
        self.url = re.search(r"https?://[\d.:]+", process.stdout.readline())[0]
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="-", max_retries=0)
        self.banner = ""

    def wait_until_ready(self):
        while "curl" not in self.banner:
            line = self.process.stdout.readline()
            assert line, "the server ended"
            self.banner += line

    def address(self, name):
        return re.search(rf"{name} at (?:https?://)?([\d.]+:\d+)", self.banner)[1]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )


@contextmanager
def serving(*arguments, ready=True, env=None, stderr=None):
    command = [*INFERRY, "serve", *map(str, arguments), "--http-port", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": stderr}
    with subprocess.Popen(command, text=True, env=env, **pipes) as process:
        try:
            served = Served(process)
            with served.http, served.client:
                if ready:
                    served.wait_until_ready()
                yield served
        finally:
            process.kill()
