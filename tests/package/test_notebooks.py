"""In a real Jupyter kernel."""

import pytest

from tests.support import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("notebook")]


@pytest.fixture(scope="module")
def cell(tmp_path_factory):
    """Runs code, and gives what the notebook would show."""
    from jupyter_client import KernelManager

    folder = tmp_path_factory.mktemp("notebook")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IPYTHONDIR", str(folder))
        patch.setenv("PYTHONPATH", str(ROOT))
        manager = KernelManager(ip="127.0.0.1", connection_file=str(folder / "kernel.json"))
        manager.start_kernel(cwd=str(folder))
    client = manager.blocking_client()

    def run(code):
        messages = []
        reply = client.execute_interactive(code, output_hook=messages.append, timeout=200)
        assert reply["content"]["status"] == "ok", "\n".join(reply["content"]["traceback"])
        contents = [message["content"] for message in messages]
        return "".join(c.get("text") or c.get("data", {}).get("text/html", "") for c in contents)

    try:
        client.start_channels()
        client.wait_for_ready(timeout=200)
        run("import time, feedline as fl")
        # Whether a cell is told of compiling depends on the cache and the machine's speed.
        run("from feedline.kernels.jit import keep_quiet; keep_quiet()")
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


PLUGIN = """
class Mine:
    @fl.hookimpl
    def feedline_sources(self):
        return {{"mine": lambda: [{{"x": {}}}]}}

fl.register(Mine())
print(fl.source("mine")[0]["x"])
"""


def test_a_cell_that_registers_can_be_run_again(cell):
    assert [cell(PLUGIN.format(value)) for value in (1, 1, 2)] == ["1\n", "1\n", "2\n"]


def test_progress_shows(cell):
    slow = 'fl.source("gaussian", size=60).map(lambda s: time.sleep(0.05) or s)'
    assert 'max="60"></progress>' in cell(f'_ = {slow}.write("set", 5)')


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_kept_workers_follow_later_cells(cell, method):
    cell("GAIN = 1\ndef helper(x): return x * GAIN")
    data = 'fl.source([{"x": 3}]).map(lambda s: {"x": helper(s["x"])})'
    cell(f"loader = {data}.loader(1, workers=1, processes={method!r})")
    show = "print(*(int(batch['x']) for batch in loader))"
    edits = ["", "GAIN = 2", "def helper(x): return -x"]
    assert [cell(f"{edit}\n{show}") for edit in edits] == ["3\n", "6\n", "-3\n"]
    cell("loader.close()")
