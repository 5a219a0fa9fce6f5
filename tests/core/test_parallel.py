import pytest

from feedline.core.runtime.parallel import for_each, in_order


def test_a_stop_iteration_does_not_cut_the_results_short():
    jobs = [iter([1]), iter([]), iter([3])]
    with pytest.raises(RuntimeError, match="StopIteration"):
        for_each("Working", next, jobs, threads=1)
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(in_order(next, jobs, threads=0))
