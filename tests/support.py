"""Helpers for tests that wait, or that start a server."""

import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import coverage
import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from inferry.tasks.loading import capability_of

INFERRY = [sys.executable, "-m", "inferry"]
SETTINGS = str(Path(__file__).parents[1] / "pyproject.toml")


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
    if is_covered := bool(coverage.Coverage.current()):
        data = coverage.Coverage.current().get_option("run:data_file")
        env = {**(env or os.environ), "COVERAGE_PROCESS_START": SETTINGS, "COVERAGE_FILE": data}
    with subprocess.Popen(command, text=True, env=env, **pipes) as process:
        try:
            served = Served(process)
            with served.http, served.client:
                if ready:
                    served.wait_until_ready()
                yield served
        finally:
            if is_covered:  # it writes what it has run only if it ends by itself
                process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(3)
            process.kill()
