import pytest

from padwise import PadwiseError
from padwise.jobs.placement import place_workers

HEAD, SMALL, GPUS = {"CPU": 0}, {"CPU": 16}, {"CPU": 32, "GPU": 4}


@pytest.mark.parametrize(
    ("alive", "node_types", "wanted", "runs_model", "expected"),
    [
        ([SMALL, SMALL], [], None, False, (32, 32, 1, 0)),
        ([SMALL, SMALL], [], None, True, (4, 4, 8, 0)),
        ([SMALL, GPUS], [], None, True, (4, 4, 1, 1)),
        ([HEAD], [(HEAD, 1), (SMALL, 3)], None, False, (1, 48, 1, 0)),
        ([HEAD], [(SMALL, -1)], 5, False, (1, 5, 1, 0)),
        ([SMALL], [(SMALL, 1), (GPUS, 2)], None, True, (1, 8, 1, 1)),
        ([SMALL], [(SMALL, 1), (GPUS, 0)], None, True, (2, 2, 8, 0)),
    ],
)
def test_the_nodes_that_can_be_started_count_too(alive, node_types, wanted, runs_model, expected):
    least, most, resources = place_workers(alive, node_types, wanted, runs_model=runs_model)
    assert (least, most, resources["num_cpus"], resources["num_gpus"]) == expected


def test_a_cluster_that_cannot_grow_is_refused():
    with pytest.raises(PadwiseError, match="room for 0 workers"):
        place_workers([HEAD], [], None, runs_model=False)
