"""What the examples that run under torchrun share."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist


@contextmanager
def process_group() -> Iterator[None]:
    if "RANK" not in os.environ:
        sys.exit(f"Start this with torchrun, as in: torchrun --nproc-per-node 2 {sys.argv[0]} ...")
    dist.init_process_group("gloo")
    try:
        yield
        # Gloo's threads must let go of the last tensors before Python starts to shut down.
        dist.barrier()
    finally:
        dist.destroy_process_group()


def report(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)
