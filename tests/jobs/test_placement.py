import pytest

from padwise import PadwiseError
from padwise.jobs.placement import place_workers

HEAD, SMALL, GPUS = {"CPU": 0}, {"CPU": 16}, {"CPU": 32, "GPU": 4}


@pytest.mark.parametrize(
    ("nodes", "wanted", "runs_model", "can_grow", "expected"),
    [
        ([HEAD, SMALL, SMALL], None, False, False, (32, 32, 1, 0)),
        ([SMALL, SMALL], None, True, False, (4, 4, 8, 0)),
        ([SMALL, SMALL], 8, True, False, (8, 8, 4, 0)),
        ([SMALL, GPUS], None, True, False, (4, 4, 1, 1)),
        ([SMALL], 99, False, True, (16, 99, 1, 0)),
        ([SMALL], 9, True, True, (2, 9, 8, 0)),
        ([GPUS], 16, True, True, (4, 16, 1, 1)),
    ],
)
def test_workers_fit_the_nodes(nodes, wanted, runs_model, can_grow, expected):
    least, most, resources = place_workers(nodes, wanted, runs_model=runs_model, can_grow=can_grow)
    assert (least, most, resources["num_cpus"], resources["num_gpus"]) == expected


@pytest.mark.parametrize(("nodes", "wanted"), [([HEAD], None), ([SMALL], 17)])
def test_a_cluster_that_cannot_grow_is_refused(nodes, wanted):
    with pytest.raises(PadwiseError, match="has room for"):
        place_workers(nodes, wanted, runs_model=False, can_grow=False)
