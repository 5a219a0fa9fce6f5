"""Ranks, parts and shares of the machine, from the variables that each launcher sets."""

import math
import os
import warnings

import pytest
import tqdm

import feedline as fl
from feedline.core.runtime import machine
from tests.support import contents, numbered

GIB = 2**30
SRUN = {"SLURM_PROCID": 1, "SLURM_NTASKS": 2, "SLURM_STEP_NUM_TASKS": 2}
OPEN_MPI = {"OMPI_COMM_WORLD_RANK": 1, "OMPI_COMM_WORLD_SIZE": 2}
MPICH = {"PMI_RANK": 1, "PMI_SIZE": 2}
LIGHTNING = {"WORLD_SIZE": 2, "LOCAL_RANK": 1, "NODE_RANK": 0}

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def launched(monkeypatch):
    def set_variables(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return set_variables


def ids(loader):
    return [each for batch in loader for each in batch["id"].tolist()]


@pytest.mark.parametrize("variables", [SRUN, OPEN_MPI, MPICH])
def test_tasks_without_a_group_are_refused_and_both_remedies_work(variables, launched):
    launched(variables)
    for loader in (numbered(4).loader(2), fl.stream(list(numbered(4))).loader(2, steps=1)):
        with pytest.raises(fl.UsageError, match="started 2 tasks.*same samples.*world_size=2"):
            ids(loader)
    assert ids(numbered(4).loader(2, world_size=2)) == [1, 3]
    assert ids(numbered(4).loader(2, world_size=1)) == [0, 1, 2, 3]
    with pytest.raises(fl.UsageError, match="needs rank="):
        ids(numbered(4).loader(2, world_size=3))


def test_a_batch_script_is_one_task_and_torchrun_inside_srun_decides(launched):
    launched({"SLURM_PROCID": 0, "SLURM_NTASKS": 8})
    assert ids(numbered(4).loader(2)) == [0, 1, 2, 3]
    launched(SRUN | {"RANK": 2, "WORLD_SIZE": 4})
    assert ids(numbered(4).loader(2)) == [2]


def test_lightnings_variables_give_the_length_and_on_the_first_node_the_rank(launched):
    launched(LIGHTNING)
    assert ids(numbered(8).loader(2)) == [1, 3, 5, 7]
    launched({"NODE_RANK": 1, "WORLD_SIZE": 4})
    loader = numbered(8).loader(2)
    assert len(loader) == 1
    with pytest.raises(fl.UsageError, match="initialise the process group"):
        ids(loader)


def test_a_length_from_before_the_ranks_started_is_refused_until_it_is_asked_again(launched):
    early, told = numbered(8).loader(2), numbered(8).loader(2, world_size=2)
    assert (len(early), len(told)) == (4, 2)
    launched(LIGHTNING)
    with pytest.raises(fl.UsageError, match="was 4 before .* is 2 now.*world_size=2"):
        ids(tqdm.tqdm(early, disable=True))
    assert len(early) == 2
    assert ids(early) == ids(told) == [1, 3, 5, 7]


@pytest.fixture
def big_machine(monkeypatch, tmp_path):
    """32 cores and 64 GiB. Takes the cores that the process is bound to, and its cgroup files."""

    def build(bound=32, memberships="0::/", files=None):
        for name, text in {"memberships": memberships, **(files or {})}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(bound), raising=False)
        machine.cgroup_limits.cache_clear()

    pages = {"SC_PAGE_SIZE": 4096, "SC_PHYS_PAGES": 64 * GIB // 4096}
    monkeypatch.setattr(os, "sysconf", lambda name, real=os.sysconf: pages.get(name) or real(name))
    monkeypatch.setattr(os, "cpu_count", lambda: 32)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 8)
    monkeypatch.setattr(machine, "_MOUNT", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIPS", tmp_path / "memberships")
    yield build
    machine.cgroup_limits.cache_clear()


TORCHRUN = {"LOCAL_WORLD_SIZE": 8, "TORCHELASTIC_RUN_ID": "none"}
EIGHT_TASKS = {"SLURM_STEP_TASKS_PER_NODE": "8(x12),7"}


@pytest.mark.parametrize(
    ("variables", "bound", "threads", "gibibytes"),
    [
        ({}, 32, 8, 64),
        (TORCHRUN, 32, 4, 8),
        (TORCHRUN, 16, 2, 8),
        (EIGHT_TASKS, 32, 4, 8),
        (EIGHT_TASKS, 4, 4, 8),
        (EIGHT_TASKS | {"LOCAL_WORLD_SIZE": 8}, 4, 4, 8),
        (EIGHT_TASKS | {"SLURM_CPUS_ON_NODE": 16, "SLURM_MEM_PER_CPU": 1024}, 16, 2, 2),
        (EIGHT_TASKS | {"SLURM_MEM_PER_NODE": 32768}, 32, 4, 4),
        ({"SLURM_MEM_PER_NODE": 0}, 32, 8, 64),
        (TORCHRUN | {"SLURM_STEP_TASKS_PER_NODE": 2}, 16, 2, 4),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": 8, "SLURM_STEP_TASKS_PER_NODE": 1}, 16, 4, 8),
        ({"MPI_LOCALNRANKS": 16}, 32, 2, 4),
        (LIGHTNING | {"WORLD_SIZE": 4}, 32, 8, 16),
        (LIGHTNING | {"WORLD_SIZE": 64}, 32, 4, 8),
    ],
)
def test_shares_follow_the_launcher(variables, bound, threads, gibibytes, launched, big_machine):
    launched(variables)
    big_machine(bound)
    assert (machine.default_threads(), machine.memory_share()) == (threads, gibibytes * GIB)


@pytest.mark.parametrize(
    ("memberships", "files", "cores", "memory"),
    [
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, math.inf, math.inf),
        ("0::/", {"cpu.max": "550000 100000", "memory.max": 4 * GIB}, 6, 4 * GIB),
        (
            "0::/job/step/task",
            {"job/memory.max": 2 * GIB, "job/step/task/memory.max": "max"}
            | {"job/cpu.max": "800000 100000", "job/step/cpu.max": "200000 50000"},
            4,
            2 * GIB,
        ),
        (
            "5:memory:/docker/id\n3:cpu,cpuacct:/docker/id",
            {"memory/memory.limit_in_bytes": 8 * GIB}
            | {"cpu,cpuacct/cpu.cfs_quota_us": 400000, "cpu,cpuacct/cpu.cfs_period_us": 100000},
            4,
            8 * GIB,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 9}, math.inf, math.inf),
    ],
)
def test_shares_follow_the_cgroup(memberships, files, cores, memory, launched, big_machine):
    launched({"LOCAL_WORLD_SIZE": 2})
    big_machine(32, memberships, files)
    assert machine.default_threads() == min(cores, 16) // 2
    assert machine.memory_share() == min(memory, 64 * GIB) // 2


def test_a_loader_takes_its_share_when_a_pass_begins(launched, big_machine):
    big_machine()
    loader = fl.source("gaussian", size=8).loader(2)
    launched(TORCHRUN)
    list(loader)
    assert loader._prefetcher._workers == 4


def array(task, first, last, step, count):
    numbers = {"ID": task, "MIN": first, "MAX": last, "STEP": step, "COUNT": count}
    return {f"SLURM_ARRAY_TASK_{name}": value for name, value in numbers.items()}


@pytest.mark.parametrize(
    ("processes", "warning"),
    [
        ([array(task, 3, 9, 3, 3) for task in (3, 6, 9)], None),
        ([array(task, 0, 1, 1, 2) | {"RANK": 0, "WORLD_SIZE": 1} for task in (0, 1)], None),
        ([SRUN | {"SLURM_PROCID": task} for task in (0, 1)], None),
        ([OPEN_MPI | {"OMPI_COMM_WORLD_RANK": task} for task in (0, 1)], None),
        ([array(2, 1, 3, 1, 3) | {"RANK": n, "WORLD_SIZE": 2} for n in (0, 1)], "a whole set"),
    ],
)
def test_automatic_parts_make_one_set(processes, warning, launched, tmp_path):
    numbered(60).write(tmp_path / "alone", 10)
    for variables in processes:
        launched(variables)
        with pytest.warns(UserWarning, match=warning) if warning else warnings.catch_warnings():
            written = numbered(60).write(tmp_path / "parts", 10, part="auto")
        assert (written is not None) == (variables is processes[-1])
    assert contents(tmp_path / "parts") == contents(tmp_path / "alone")


def test_an_uneven_array_is_refused(launched, tmp_path):
    launched(array(1, 1, 9, 1, 3))
    with pytest.raises(fl.UsageError, match=r"not evenly spaced.*part=\(i, n\)"):
        numbered(60).write(tmp_path, part="auto")
