"""A pipeline loader's own arguments: checking them, and how many workers they mean."""

from dataclasses import dataclass

from feedline.core import limits
from feedline.core.checking import whole_number
from feedline.core.errors import unknown
from feedline.core.machine import default_threads
from feedline.pipelines.nodes.node import Node
from feedline.pipelines.nodes.tree import code_of
from feedline.pipelines.threads import thread_count

_TAILS = ("keep", "pad", "drop")


@dataclass(frozen=True)
class Options:
    """The arguments of ``Pipeline.loader`` that only a pipeline's loader takes."""

    workers: int | None
    processes: bool | str
    tail: str
    steps: int | None
    on_error: str
    max_errors: int

    def __post_init__(self) -> None:
        if self.tail not in _TAILS:
            raise unknown("tail", self.tail, _TAILS, "loader()")
        if self.on_error not in ("raise", "skip"):
            raise unknown("on_error", self.on_error, ("raise", "skip"), "loader()")
        whole_number("max_errors", self.max_errors, least=0)

    def worker_count(self, node: Node) -> int:
        if not self.processes:
            return thread_count(code_of(node), self.workers)
        if self.workers is None:
            return default_threads()
        return whole_number("workers", self.workers, least=0, most=limits.WORKER_PROCESSES)
