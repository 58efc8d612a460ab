"""T5's bias on attention. Near distances have a bucket each, and far ones share ever wider."""

import math

import numpy as np

from inferry.engine.stored import Stored


def bias_by_distance(table: Stored, reach: int, *, causal: bool) -> Stored:
    """From a table of [buckets, heads] to the `bias` of an attention."""
    buckets, heads = table.shape
    each_way = buckets if causal else buckets // 2
    exact = each_way // 2
    ahead = np.arange(-reach, reach + 1)
    distance = np.abs(ahead)
    # In float32, as in training: several distances fall exactly on a bucket's edge.
    ratio = np.maximum(distance, exact).astype(np.float32) / exact
    growth = np.log(ratio, dtype=np.float64).astype(np.float32) / math.log(reach / exact)
    shared = np.minimum(exact + (growth * (each_way - exact)).astype(int), each_way - 1)
    bucket = np.where(distance < exact, distance, shared)
    if not causal:
        bucket[ahead > 0] += each_way
    return table.derived(lambda rows: rows[bucket].T, heads, len(bucket))
