"""One replica on Ray Serve and four, on a model that sleeps 20 ms for a batch of at most 4.

Both run at once, as two applications on a cluster of two worker nodes, beside a plain
`inferry serve`, and are measured in turn. The four are those of `inferry serve --ray`, which
chooses the proxy as it does for a user. With the argument `python`, it is told not to use HAProxy.
Needs wrk.
"""

import re
import statistics
import sys
from collections import defaultdict

import ray_cluster
from ray_cluster import URL

MODEL = """
import time
import inferry

@inferry.batched(max_batch_size=4)
def sleep(items):
    time.sleep(0.02)
    return items
"""
LOAD = """
wrk.method = 'POST'; wrk.body = '1'
function done(summary, latency) print('median', latency:percentile(50)) end
"""
ADD_ONE = f"""
import logging, sys, ray, ray.serve
from inferry.cli.ray import build
logging.disable(logging.WARNING)  # which would be of a proxy that it doesn't start
ray.init({ray_cluster.ADDRESS!r}, log_to_driver=False)
ray.serve.run(build({{"models": sys.argv[1]}}), name="one", route_prefix="/1")
"""
SERVE = [sys.executable, "-m", "inferry", "serve"]
URLS = {"plain": "http://127.0.0.1:9000", "one": f"{URL}/1", "four": URL}


def start(cluster: ray_cluster.Cluster) -> None:
    model = f"{cluster.home}/sleeper.py:sleep"
    (cluster.home / "sleeper.py").write_text(MODEL)
    (cluster.home / "load.lua").write_text(LOAD)
    for cpus in (0, 3, 3):
        cluster.add_node(cpus)
    for flags in (["--ray", ray_cluster.ADDRESS, "--replicas=4"], ["--http-port=9000"]):
        next(line for line in cluster.start(*SERVE, model, *flags).stdout if "Ready" in line)
    assert cluster.start(sys.executable, "-c", ADD_ONE, model).wait() == 0


def measure(
    cluster: ray_cluster.Cluster, url: str, connections: int, seconds: int
) -> tuple[float, float]:
    """Requests a second, and their median latency in ms."""
    flags = [
        "-t1",
        f"-c{connections}",
        f"-d{seconds}",
        "--timeout=30",
        "-s",
        cluster.home / "load.lua",
    ]
    report = cluster.start("wrk", *flags, f"{url}/predict/sleep").communicate()[0]
    if "Non-2xx" in report or "Socket errors" in report:
        raise SystemExit(report)
    rate, median = re.search(r"Requests/sec:\s*(\S+).*median\s*(\d+)", report, re.DOTALL).groups()
    return float(rate), int(median) / 1e3


def compare(proxy: str, rounds: int = 3) -> None:
    rates, latencies = defaultdict(list), defaultdict(list)
    with ray_cluster.cluster() as cluster:
        if proxy == "python":
            cluster.env["RAY_SERVE_ENABLE_HA_PROXY"] = "0"
        start(cluster)
        used = "HAProxy" if any(cluster.home.glob("*/cfg")) else "Serve's Python proxy"
        for url in URLS.values():
            measure(cluster, url, 16, 1)
        for _ in range(rounds):
            for name, url in URLS.items():
                rates[name].append(measure(cluster, url, 64, 4)[0])
            for name, url in URLS.items():
                latencies[name].append(measure(cluster, url, 1, 1)[1])
    rate = {name: statistics.median(values) for name, values in rates.items()}
    lone = {name: statistics.median(values) for name, values in latencies.items()}
    print(f"Through {used}:")
    for name in URLS:
        runs = ", ".join(f"{each:.0f}" for each in rates[name])
        print(f"{name:>5}: {rate[name]:.0f} requests/s ({runs}), and {lone[name]:.1f} ms alone")
    print(f"Four replicas reach {rate['four'] / rate['one']:.2f}x the rate of one.")
    print(f"A lone request takes {lone['four'] - lone['plain']:.1f} ms more than without Ray.")


if __name__ == "__main__":
    for each in sys.argv[1:] or ["default"]:
        compare(each)
