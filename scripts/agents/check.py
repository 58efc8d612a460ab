"""Serves a model, and runs each framework against it: check.py INFERRY MODEL [FRAMEWORK...]

A framework that raises has failed. The model samples, as these clients leave it to, so one whose
answer is merely wrong is tried again, up to three times.
"""

import os
import re
import subprocess
import sys
import traceback

os.environ |= {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_TELEMETRY": "False",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
    "NO_PROXY": "127.0.0.1",
}

from frameworks import FRAMEWORKS, calls

TRIES = 3


def check(name, url, model):
    for number in range(1, TRIES + 1):
        calls.clear()
        try:
            answer, person = FRAMEWORKS[name](url, model)
        except Exception:
            traceback.print_exc()
            break
        print(f"  {calls} {answer!r} {person!r}")
        used_both = {("get_weather", "Oslo"), ("add", 1234, 4321)} <= {*calls}
        is_right = "5555" in answer.replace(",", "") and "21" in answer
        if used_both and is_right and (person.name, person.age) == ("Ada Lovelace", 36):
            print(f"{name}: passed at try {number}", flush=True)
            return True
    print(f"{name}: FAILED", flush=True)
    return False


def main(inferry, model, *names):
    command = [inferry, "serve", model, "--precision", "int8", "--http-port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            ready = next(line for line in server.stdout if line.startswith("Ready"))
            url = re.search(r"http://[\d.]+:\d+", ready)[0]
            passed = [check(name, url, model) for name in names or FRAMEWORKS]
        finally:
            server.terminate()
    sys.exit(not all(passed))


if __name__ == "__main__":
    main(*sys.argv[1:])
