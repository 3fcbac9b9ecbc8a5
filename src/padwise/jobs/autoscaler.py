"""Have a cluster that has scaled to zero start a node. Ray does not tell which kinds it has, so one is asked for."""

import time
import warnings
from typing import Any

from padwise.errors import PadwiseError, PadwiseWarning

_TO_DECIDE, _TO_START = 15, 1200  # seconds. An autoscaler looks at the demand every 5


def has_autoscaler() -> bool:
    """Say whether an autoscaler has given the nodes their types. Ray names any other node's after its id."""
    status = _status()
    types = (each.ray_node_type_name for each in (*status.active_nodes, *status.idle_nodes))
    return any(each and not each.startswith("node_") for each in types)


def start_node_with(resources: dict[str, float]) -> None:
    """Wait for a node with these resources, unless the autoscaler starts none for them."""
    from ray.util import placement_group, remove_placement_group

    demand, began, is_coming = placement_group([resources]), time.monotonic(), False
    try:
        while not demand.wait(1):
            if not is_coming and ((status := _status()).pending_launches or status.pending_nodes):
                is_coming = True
                warnings.warn("Waiting for the cluster to start a node.", PadwiseWarning, stacklevel=1)
            if time.monotonic() > began + _TO_START:
                raise PadwiseError(f"The cluster has started no node in {_TO_START // 60} minutes. See `ray status`.")
            if is_coming and time.monotonic() > began + _TO_DECIDE:
                status = _status()
                if not (status.pending_launches or status.pending_nodes or demand.wait(_TO_DECIDE)):
                    return  # That node was for someone else, or has failed.
            elif time.monotonic() > began + _TO_DECIDE:
                return
    finally:
        remove_placement_group(demand)


def _status() -> Any:
    import ray
    from ray.autoscaler.v2.sdk import get_cluster_status

    return get_cluster_status(ray.get_runtime_context().gcs_address)
