"""What the examples that run under torchrun share."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist


@contextmanager
def process_group() -> Iterator[None]:
    """Run the block as one rank of a job, and end the process when all ranks are through it."""
    if "RANK" not in os.environ:
        sys.exit(f"Start this with torchrun, as in: torchrun --nproc-per-node 2 {sys.argv[0]} ...")
    dist.init_process_group("gloo")
    yield
    dist.barrier()
    # Gloo's threads can outlive destroy_process_group, and abort a Python that is shutting down.
    sys.stdout.flush()
    os._exit(0)


def report(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)
