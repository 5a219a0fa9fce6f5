import gc
import os
import time
import warnings
from types import SimpleNamespace

import pytest

import feedline as fl
from tests.support import ROOT

SHARED = ROOT.parent / "shared"

# Other interpreters must import this checkout, even where another one is installed.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Despite its name: loopback only, anywhere.
os.environ["FEEDLINE_COMPILE_AHEAD"] = "0"  # The other core runs tests too.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["HF_HUB_OFFLINE"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the test files import lasts, and would cost every search for garbage a second."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    """Slow tests go first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: not item.get_closest_marker("slow"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def shared():
    if not (SHARED / "data").is_dir():
        reason = "needs the real data files in ../shared/data"
        pytest.fail(reason) if os.environ.get("CI") else pytest.skip(reason)
    return SHARED


@pytest.fixture(scope="session")
def data(shared):
    return shared / "data"


@pytest.fixture(autouse=True)
def cache_dir(tmp_path_factory, monkeypatch):
    """Every test has an empty disk cache, and never sees the user's."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("FEEDLINE_CACHE_DIR", str(folder))
    monkeypatch.delenv("FEEDLINE_CACHE_SIZE", raising=False)
    return folder


@pytest.fixture(autouse=True)
def _no_ranks_from_outside(monkeypatch):
    launchers = ("RANK", "WORLD_SIZE", "LOCAL_", "NODE_RANK", "SLURM_", "OMPI_", "PMI_", "MPI_")
    for name in [name for name in os.environ if name.startswith(launchers)]:
        monkeypatch.delenv(name)


@pytest.fixture
def silent(monkeypatch):
    """Feedline's warnings are errors, in the interpreters that the test starts too."""
    startup = ROOT / "tests" / "support" / "startup"
    monkeypatch.setenv("PYTHONPATH", f"{startup}{os.pathsep}{os.environ['PYTHONPATH']}")
    monkeypatch.setenv("FEEDLINE_TESTS_ARE_STRICT", "1")
    with warnings.catch_warnings(action="error", category=fl.FeedlineWarning):
        yield


@pytest.fixture
def pauses(monkeypatch):
    """The waits between attempts to reach a store, which pass on a clock of their own."""
    asked = []
    clock = SimpleNamespace(time=time.time, monotonic=lambda: time.monotonic() + sum(asked))
    monkeypatch.setattr("feedline.storage.remote.retrying.pause", asked.append)
    monkeypatch.setattr("feedline.storage.remote.retrying.time", clock)
    return asked


@pytest.fixture
def plugin():
    """``plugin(sources={...}, stages={...}, codecs={...})`` registers them for one test."""
    made = []

    def register(sources=None, stages=None, codecs=None):
        class Plugin:
            @fl.hookimpl
            def feedline_sources(self):
                return sources

            @fl.hookimpl
            def feedline_stages(self):
                return stages

            @fl.hookimpl
            def feedline_codecs(self):
                return codecs

        made.append(Plugin())
        fl.register(made[-1])
        return made[-1]

    yield register
    for each in made:
        fl.unregister(each)
