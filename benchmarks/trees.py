"""Inferry beside MLServer, on tree models that get one row a request from 64 connections.

MLServer first tries each of its settings below on each model, and is then timed at its best.
Needs wrk.
"""

import argparse
import json
import os
import statistics
import tempfile
from contextlib import ExitStack
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import httpx
import joblib
import lightgbm
import numpy as np
import real_triton
import xgboost
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from tensor_serving import inferry_command, load_http, running, write_script

CONNECTIONS = 64
WORKERS = (0, 2)  # with 0, MLServer runs its models in its own process
BATCHING = ((0, 0.0), (16, 0.002), (32, 0.01), (64, 0.02))  # the most rows, and seconds to wait
ROWS, CLASSES = make_classification(4000, 30, n_informative=15, random_state=0)
ROW = ROWS[:1].round(4)
BODY = {
    "inputs": [{"name": "input", "datatype": "FP64", "shape": [1, 30], "data": ROW[0].tolist()}],
    "outputs": [{"name": "predict"}],
}
IMPLEMENTATIONS = {
    "xgboost": "mlserver_xgboost.XGBoostModel",
    "lightgbm": "mlserver_lightgbm.LightGBMModel",
    "sklearn": "mlserver_sklearn.SKLearnModel",
}


class Trained(NamedTuple):
    file: Path
    answer: float  # its library's own, for ROW


class Target(NamedTuple):
    port: int
    model: str
    settings: str = ""

    @property
    def route(self) -> str:
        return f"/v2/models/{self.model}/infer"


def train(folder: Path) -> dict[str, Trained]:
    """Each has 100 trees."""
    boosted = xgboost.XGBClassifier(n_estimators=100, max_depth=6).fit(ROWS, CLASSES)
    boosted.save_model(folder / "xgboost.ubj")
    light = lightgbm.LGBMRegressor(n_estimators=100, verbose=-1).fit(ROWS, CLASSES).booster_
    light.save_model(folder / "lightgbm.txt")
    forest = RandomForestClassifier(100, max_depth=10, random_state=0).fit(ROWS, CLASSES)
    joblib.dump(forest, folder / "sklearn.joblib")
    models = {"xgboost.ubj": boosted, "lightgbm.txt": light, "sklearn.joblib": forest}
    return {
        Path(name).stem: Trained(folder / name, model.predict(ROW)[0])
        for name, model in models.items()
    }


def configure_mlserver(
    folder: Path, models: dict[str, Trained], workers: int
) -> dict[str, list[Target]]:
    """Writes its settings, with a copy of each model for each way of batching."""
    http, grpc = real_triton.free_ports(2)
    settings = {
        "host": "127.0.0.1",
        "http_port": http,
        "grpc_port": grpc,
        "parallel_workers": workers,
    }
    settings |= {"debug": False, "metrics_endpoint": None, "gzip_enabled": False}
    settings |= {"metrics_dir": str(folder / ".metrics"), "environments_dir": str(folder / ".envs")}
    folder.mkdir()
    (folder / "settings.json").write_text(json.dumps(settings))
    targets = {name: [] for name in models}
    for name, (rows, wait) in product(models, BATCHING):
        own = {"name": f"{name}-{rows}", "implementation": IMPLEMENTATIONS[name]}
        own |= {"max_batch_size": rows, "max_batch_time": wait}
        own |= {"parameters": {"uri": str(models[name].file)}}
        (folder / own["name"]).mkdir()
        (folder / own["name"] / "model-settings.json").write_text(json.dumps(own))
        batching = f"batches of {rows} within {wait * 1e3:g} ms" if rows else "no batching"
        targets[name].append(Target(http, own["name"], f"{workers} workers, {batching}"))
    return targets


def check_answers(
    http: httpx.Client, targets: dict[str, list[Target]], models: dict[str, Trained]
) -> None:
    for name, own in targets.items():
        for target in own:
            reply = http.post(f"http://127.0.0.1:{target.port}{target.route}", json=BODY)
            answer = reply.raise_for_status().json()["outputs"][0]["data"]
            np.testing.assert_array_equal(answer, [models[name].answer])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=Path, help="an environment with MLServer")
    parser.add_argument("--models", nargs="+", choices=IMPLEMENTATIONS, default=[*IMPLEMENTATIONS])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=2)
    args = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        http = stack.enter_context(httpx.Client(trust_env=False, timeout=60))
        models = {name: each for name, each in train(folder).items() if name in args.models}
        write_script(folder, BODY)

        def start(command: list, targets: dict[str, list[Target]], environment=None) -> None:
            check = partial(check_answers, http, targets, models)
            stack.enter_context(running(command, environment, check))

        def rate(name: str, target: Target, seconds: int) -> float:
            figure = load_http(folder, target.port, CONNECTIONS, seconds, target.route)
            check_answers(http, {name: [target]}, models)  # which waits for what is still queued
            return figure

        ports = real_triton.free_ports(3)
        ours = {name: [Target(ports[0], name)] for name in models}
        start(inferry_command(*(each.file for each in models.values()), ports=ports), ours)
        theirs = {name: [] for name in models}
        # Like Inferry's, its models get one thread each.
        environment = os.environ | {"OMP_NUM_THREADS": "1", "OTEL_SDK_DISABLED": "true"}
        for workers in WORKERS:
            targets = configure_mlserver(root := folder / f"mlserver-{workers}", models, workers)
            start([args.peer / "bin/mlserver", "start", root], targets, environment)
            theirs = {name: theirs[name] + targets[name] for name in models}

        print(f"{'Requests/s':10} {'Inferry':>8} {'MLServer':>8} {'Ratio':>6}  MLServer's best")
        for name in models:
            best = max(theirs[name], key=partial(rate, name, seconds=1))
            rounds = [
                [rate(name, target, args.seconds) for target in (*ours[name], best)]
                for _ in range(args.rounds)
            ]
            own, peer = map(statistics.median, zip(*rounds, strict=True))
            print(
                f"{name:10} {own:8.0f} {peer:8.0f} {own / peer:6.1f}  {best.settings}", flush=True
            )


if __name__ == "__main__":
    main()
