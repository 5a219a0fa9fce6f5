"""Copying runs of bytes between addresses, whose memory the caller keeps alive."""

from feedline.core.batch import Array
from feedline.kernels.intrinsics import copy_bytes
from feedline.kernels.jit import kernel


@kernel
def copy_runs(targets: Array, sources: Array, sizes: Array) -> None:
    for row in range(len(sizes)):
        copy_bytes(targets[row], sources[row], sizes[row])
