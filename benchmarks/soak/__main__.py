"""Soaks a real server, overloads it, and prints what held. Exits with 1 if anything didn't."""

import argparse
import gc
import re
import shutil
import sys
import tempfile
from pathlib import Path
from random import Random

import uvloop

from soak import overload, swapping
from soak.endurance import Soak
from soak.ledger import Verdict
from soak.models import Answers
from soak.server import started

# Workers are killed as they start, too. Nothing else that is done to the server is an error.
_ALARMING = re.compile(r"^.*(?:Traceback|ERROR(?!.* Can't restart)).*", re.MULTILINE)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="soak", description=__doc__)
    parser.add_argument("--seconds", type=float, default=600, help="of the soak; 0 skips it")
    parser.add_argument(
        "--overload-seconds", type=float, default=8, help="at each load, for each model; 0 skips it"
    )
    parser.add_argument("--swapping-seconds", type=float, default=120, help="on demand; 0 skips it")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--sabotage", action="store_true", help="serve a faulty function, to see the checks fail"
    )
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    folder, rng = Path(tempfile.mkdtemp(prefix="inferry-soak-")), Random(arguments.seed)
    answers = Answers(folder / "small")
    verdicts: list[Verdict] = []
    gc.freeze()  # or the clients' own pauses would be taken for the server's
    with started(folder, answers, sabotage=arguments.sabotage) as server:
        if arguments.seconds:
            verdicts += uvloop.run(Soak(server, answers, rng).run(arguments.seconds))
        if arguments.overload_seconds:
            verdicts += uvloop.run(overload.run(server, answers, rng, arguments.overload_seconds))
        fault = server.stop()
    verdicts.append(Verdict("stopping", not fault, fault or "status 0, and no worker left"))
    if arguments.swapping_seconds:
        verdicts += swapping.run(folder, arguments.swapping_seconds, arguments.seed)
    alarms = _ALARMING.findall((folder / "log").read_text())
    seen = f"{len(alarms)}: {alarms[0]}" if alarms else "none"
    verdicts.append(Verdict("errors in the log", not alarms, seen))

    width = max(len(verdict.check) for verdict in verdicts)
    for check, passed, seen in verdicts:
        print(f"{'ok' if passed else 'FAILED':6} {check:{width}}  {seen:.160}")
    if all(verdict.passed for verdict in verdicts):
        shutil.rmtree(folder)
        return 0
    print(f"The server's log is {folder / 'log'}.")
    return 1


sys.exit(main())
