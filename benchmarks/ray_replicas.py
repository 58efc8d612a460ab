"""One replica on Ray Serve and four, on a model that sleeps 20 ms for a batch of at most 4.

Both run at once, as two applications on a cluster of two worker nodes, beside a plain
`inferry serve`, and are measured in turn. The arguments name Serve's proxies to try: haproxy,
python, or by default both. Needs wrk.
"""

import re
import statistics
import sys
import time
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
# `serve run` would have the proxy log each request, which `inferry serve --ray` doesn't.
START_SERVE = f"""
import ray, ray.serve
from inferry.server.ray.replica import QUIET
ray.init({ray_cluster.ADDRESS!r}, log_to_driver=False)
ray.serve.start("HeadOnly", {{"host": "127.0.0.1"}}, logging_config=QUIET)
"""
URLS = {"plain": "http://127.0.0.1:9000", "one": f"{URL}/1", "four": f"{URL}/4"}


def start(cluster: ray_cluster.Cluster) -> None:
    model = f"{cluster.home}/sleeper.py:sleep"
    (cluster.home / "sleeper.py").write_text(MODEL)
    (cluster.home / "load.lua").write_text(LOAD)
    applications = [
        {
            "name": f"replicas-{count}",
            "route_prefix": f"/{count}",
            "import_path": "inferry.cli.ray:build",
            "args": {"models": model, "replicas": count},
        }
        for count in (1, 4)
    ]
    for cpus in (0, 3, 3):
        cluster.add_node(cpus)
    cluster.start(sys.executable, "-c", START_SERVE).wait()
    cluster.deploy({"applications": applications})
    with cluster.client() as http:
        while http.get("/4/metrics").text.count("\nprocess_open_fds") < 4:
            time.sleep(0.5)
    plain = cluster.start(sys.executable, "-m", "inferry", "serve", model, "--http-port=9000")
    next(line for line in plain.stdout if "Ready" in line)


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
        if proxy == "haproxy":
            cluster.use_haproxy()
        start(cluster)
        for url in URLS.values():
            measure(cluster, url, 16, 1)
        for _ in range(rounds):
            for name, url in URLS.items():
                rates[name].append(measure(cluster, url, 64, 4)[0])
            for name, url in URLS.items():
                latencies[name].append(measure(cluster, url, 1, 1)[1])
    rate = {name: statistics.median(values) for name, values in rates.items()}
    lone = {name: statistics.median(values) for name, values in latencies.items()}
    print(f"Through the proxy {proxy}:")
    for name in URLS:
        runs = ", ".join(f"{each:.0f}" for each in rates[name])
        print(f"{name:>5}: {rate[name]:.0f} requests/s ({runs}), and {lone[name]:.1f} ms alone")
    print(f"Four replicas reach {rate['four'] / rate['one']:.2f}x the rate of one.")
    print(f"A lone request takes {lone['four'] - lone['plain']:.1f} ms more than without Ray.")


if __name__ == "__main__":
    for each in sys.argv[1:] or ("haproxy", "python"):
        compare(each)
