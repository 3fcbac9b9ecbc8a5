"""Decide how many workers a job has on a cluster, and what each of them takes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from padwise.errors import PadwiseError

Resources = Mapping[str, float]  # of a node, by Ray's names

_CORES_A_MODEL = 8


class Placement(NamedTuple):
    least: int  # workers that start at once
    most: int
    resources: dict[str, int]


def place_workers(nodes: Sequence[Resources], wanted: int | None, *, runs_model: bool, can_grow: bool) -> Placement:
    """Fit the workers to the nodes that are up. If the cluster `can_grow`, more may be wanted than those hold."""
    cores = [int(each["CPU"]) for each in nodes if each.get("CPU")]
    gpus = sum(int(each.get("GPU", 0)) for each in nodes if each.get("CPU")) if runs_model else 0
    usual = sum(max(each // _CORES_A_MODEL, min(each, 2)) for each in cores) if runs_model else sum(cores)
    workers, room = wanted or gpus or usual, gpus or sum(cores)
    if not room or (workers > room and not can_grow):
        raise PadwiseError(f"The cluster has room for {room} workers. Add nodes, or give fewer --workers.")
    now = min(workers, gpus or usual) if can_grow else workers
    fitting = (n for n in range(max(cores), 0, -1) if sum(each // n for each in cores) >= now)
    return Placement(
        now, workers, {"num_cpus": next(fitting, 1) if runs_model and not gpus else 1, "num_gpus": int(gpus > 0)}
    )
