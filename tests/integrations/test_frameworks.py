"""Every trainer and launcher, each real and on two processes over gloo on loopback."""

import itertools
import json

import pytest

from tests.support import JOBS, ON_LOOPBACK, ROOT, free_port, python, torchrun
from tests.support.jobs import whole_batches
from tests.support.jobs.frameworks import EPOCHS, data

pytestmark = pytest.mark.slow

JOB = JOBS / "frameworks.py"
#: Each job's name, its steps in an epoch, and how often it resumes.
UNDER_TORCHRUN = [
    ("torch", 3, 9),
    ("lightning", 3, 12),
    ("limited", 2, 9),
    ("accelerate", 3, 9),
    ("trainer", 3, 8),
]
LAUNCHING_ITSELF = [("lightning", 3, 12), ("spawn", 3, 1), ("fabric", 3, 9)]


@pytest.fixture(scope="module")
def under_torchrun(tmp_path_factory):
    """One launch for all, since the imports take longer than the training."""
    folder, jobs = tmp_path_factory.mktemp("jobs"), [job for job, *_ in UNDER_TORCHRUN]
    torchrun(2, "--module", "tests.support.jobs.frameworks", folder, *jobs, cwd=ROOT)
    return folder


def steps_of(folder, run):
    """Each step's rows over both ranks, in the order of their positions."""
    ranks = [json.loads((folder / f"{run}.{rank}.json").read_text()) for rank in range(2)]
    interleaved = (itertools.zip_longest(*step) for step in zip(*ranks, strict=True))
    return [[row for pair in step for row in pair if row] for step in interleaved]


@pytest.mark.xdist_group("jobs")
@pytest.mark.parametrize(("job", "steps", "resumes"), UNDER_TORCHRUN)
def test_training_evaluation_and_resumes_are_exact(job, steps, resumes, under_torchrun):
    assert_exact(under_torchrun / job, job, steps, resumes)


@pytest.mark.parametrize(("job", "steps", "resumes"), LAUNCHING_ITSELF)
def test_so_they_are_where_a_trainer_launches_its_ranks(job, steps, resumes, tmp_path):
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    python(JOB, tmp_path, job, env=ON_LOOPBACK | address)
    assert_exact(tmp_path / job, job, steps, resumes)


def assert_exact(folder, job, steps, resumes):
    read = data().read(range(9 * EPOCHS))
    rows = [list(row) for row in zip(read["id"].tolist(), read["noise"].tolist(), strict=True)]
    epochs = [rows[start : start + 9] for start in range(0, len(rows), 9)]
    assert all(sorted(row[0] for row in epoch) == list(range(9)) for epoch in epochs)
    assert len({row[1] for row in rows}) == len(rows)
    cuts = [0, 4, 8, 9] if job == "trainer" else [0, 4, 7, 9]
    expected = [epoch[cuts[step] : cuts[step + 1]] for epoch in epochs for step in range(steps)]

    assert steps_of(folder, "unbroken") == expected
    assert [row for step in steps_of(folder, "validated") for row in step] == epochs[0]
    runs = [path.name.removesuffix(".0.json") for path in folder.glob("*step=*.0.json")]
    assert len(runs) == resumes
    for run in runs:
        assert steps_of(folder, run) == expected[int(run.rpartition("=")[2]) :], run


def test_whole_batches_arrive_count_and_resume_under_each_trainer(tmp_path):
    def planned(pipeline, epochs):
        loader = pipeline.loader()
        return [[*map(whole_batches.rows_of, loader)] for _ in range(epochs)]

    def dealt(*ranks):
        return [rows for step in zip(*ranks, strict=True) for rows in step if rows]

    def flat(lists):
        return [*itertools.chain(*lists)]

    torchrun(2, "--module", whole_batches.__name__, tmp_path, cwd=ROOT)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    epochs, drawn = planned(whole_batches.data(), 4), planned(whole_batches.drawn(), 4)
    assert len(epochs[0]) % 2, "the last step is to have filler"
    assert len({-(-len(each) // 2) for each in drawn}) > 1, "epochs are to differ in steps"
    assert first["accelerate"] == second["accelerate"] == flat(flat(epochs[:2]))
    assert dealt(first["lightning"], second["lightning"]) == flat(epochs)
    assert dealt(first["drawn"], second["drawn"]) == flat(drawn)
    unbroken, resumed, predicted, losses = zip(first["trainer"], second["trainer"], strict=True)
    assert (dealt(*unbroken), dealt(*resumed)) == (flat(epochs[:2]), flat(epochs[:2])[4:])
    assert (predicted[0], losses[0]) == (flat(epochs[0]), pytest.approx(9.5))


@pytest.fixture(scope="module")
def tutorials(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tutorials")
    torchrun(2, "--module", "tests.support.jobs.tutorials", folder, cwd=ROOT)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.xdist_group("tutorials")
@pytest.mark.parametrize("job", ["torch", "fabric", "lightning", "accelerate", "trainer"])
def test_each_tutorial_runs_as_with_a_dataloader(job, tutorials):
    def samples(side):
        steps = zip(*(rank[job][side]["samples"] for rank in tutorials), strict=True)
        return [sorted(first + second) for first, second in steps]

    assert samples("ours") == samples("theirs")
    assert [*itertools.chain(*samples("ours"))] == [*range(40)] * 2
    for rank in tutorials:
        for name in ("rates", "metrics"):
            assert rank[job]["ours"][name] == pytest.approx(rank[job]["theirs"][name], abs=1e-5)
            assert len(set(rank[job]["ours"][name])) > 1
