"""Decide how many workers a job has on a cluster, and what each of them takes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from padwise.errors import PadwiseError

Resources = Mapping[str, float]  # of a node, by Ray's names

_CORES_A_MODEL = 8
_UNLIMITED_NODES = 64  # stands for a kind of node that has no limit, unless the workers are given


class Placement(NamedTuple):
    least: int  # workers that start at once
    most: int
    resources: dict[str, int]


def place_workers(
    alive: Sequence[Resources], node_types: Sequence[tuple[Resources, int]], wanted: int | None, *, runs_model: bool
) -> Placement:
    """Count the nodes that an autoscaler may start as if they were there. It starts them as the workers get busy."""
    possible = [each for each, most in node_types for _ in range(most if most >= 0 else wanted or _UNLIMITED_NODES)]
    # A model takes the GPUs that a cluster has or can get, and no CPU node that happens to be up.
    key = "GPU" if runs_model and any(each.get("GPU") for each in (*alive, *possible)) else "CPU"
    if _room(possible, key) <= _room(alive, key):
        possible = list(alive)
    cores, room = [int(each.get("CPU", 0)) for each in possible], _room(possible, key)
    is_model_on_cpu = runs_model and key == "CPU"
    workers = wanted or (sum(max(each // _CORES_A_MODEL, min(each, 2)) for each in cores) if is_model_on_cpu else room)
    if not 0 < workers <= room:
        raise PadwiseError(f"The cluster has room for {room} workers. Add nodes, or give fewer --workers.")
    each_takes = 1
    if is_model_on_cpu:
        each_takes = next(n for n in range(max(cores), 0, -1) if sum(each // n for each in cores) >= workers)
    now = _room(alive, key) // each_takes
    return Placement(min(max(now, 1), workers), workers, {"num_cpus": each_takes, "num_gpus": int(key == "GPU")})


def _room(nodes: Sequence[Resources], key: str) -> int:
    return sum(int(each.get(key, 0)) for each in nodes if each.get("CPU"))
