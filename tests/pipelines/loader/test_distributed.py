"""Real processes, over gloo on loopback."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support import JOBS, free_port, numbered, torchrun

pytestmark = pytest.mark.slow

GLOO = JOBS / "gloo.py"


def report(done):
    return json.loads(done.stdout.splitlines()[-1])


def test_ranks_stay_even_and_metrics_exact(tmp_path):
    assert numbered(101).write(tmp_path).blocks == [101]
    found, cubes = report(torchrun(4, GLOO, "evenness", tmp_path)), sum(n**3 for n in range(101))
    assert (found["early"], found["three"], found["metrics"]) == ([cubes, 101], [9, 3], [cubes] * 3)
    assert found["mesh"] == [[0, 2], [0, 2], [1, 3], [1, 3]]


def test_a_job_killed_on_four_ranks_resumes_on_two_even_across_nodes(tmp_path):
    unbroken = report(torchrun(1, GLOO, "training", tmp_path / "none", 0))
    killed = torchrun(4, GLOO, "training", tmp_path / "saved", 15, check=False)
    assert "SIGKILL" in killed.stderr
    job, port = [GLOO, "training", tmp_path / "saved", 0], free_port()
    with ThreadPoolExecutor() as pool:
        nodes = list(
            pool.map(
                lambda n: torchrun(1, "--nnodes=2", f"--node-rank={n}", *job, port=port), range(2)
            )
        )
    resumed = report(nodes[0])
    assert resumed["seen"] == unbroken["seen"][13:]
    np.testing.assert_allclose(resumed["weights"], unbroken["weights"], rtol=1e-5)
