"""The kernels that move a batch from mapped tars into its arrays."""

from mmap import PAGESIZE

import numpy as np

from feedline.core.batch import Array
from feedline.kernels.crc32c import ALL_ONES, feed, feed_few
from feedline.kernels.intrinsics import (
    C_ARGUMENTS,
    call_c,
    copy_bytes,
    finish_streaming,
    load8,
    load64,
    prefetch,
    store64,
)
from feedline.kernels.jit import helper, i32, i64, inlined, kernel, u64
from feedline.shards.format.sidecar import BLOCK
from feedline.storage.cache.page_cache import page_probe

# A row of ``jobs``: the field's place in a sample, what to do, and for what output.
PLACE, ACTION, TARGET, ROW_BYTES = range(4)
# Actions: copy the member's last bytes; parse it as an int64; leave it for a codec.
COPY_TAIL, PARSE_DECIMAL, CHECK_ONLY = range(3)
# A row of ``shards``: the addresses of the tar and of its member records, where the sidecar states
# its checksum and what it stated on opening, and the last page of each file.
TAR, RECORDS, STAMP_AT, STAMP, TAR_END, SIDECAR_END = range(6)
# The phases of a read, as bits.
LOCATE, GATHER = 1, 2
# What is located for each member.
ADDRESS, SIZE, CHECKSUM, CODEC = range(4)

# What a kernel returns, unless it is the flat place of the first damaged member.
# A shard whose files have changed under their maps gives CHANGED less the row.
DONE, NOT_OPEN, CHANGED = -1, -2, -3

#: Shards in one read, since each takes two system calls.
MOST_PROBED = 64
NO_PROBE = np.zeros(1, np.int64)

_RECORD_BYTES = 16
_ROWS_AHEAD = 16
_LINE = 64
_SHORT_MEMBER = 768
_PREFETCHED_BYTES = 512
# A smaller output is still in the cache when the next stage reads it.
_CACHE_BYTES = 6 * 2**20


@inlined
def _shard_of(starts: Array, index: int) -> int:
    """A binary search without branches, which shuffled indices would mispredict."""
    shard, span = 0, len(starts) - 1
    while span > 1:
        half = span >> 1
        shard += half * (starts[u64(shard + half)] <= index)
        span -= half
    return shard


@inlined
def _is_whole(shard: Array, probe: Array) -> bool:
    """Whether neither file has been cut short under its map."""
    for column in range(TAR_END, SIDECAR_END + 1):
        probe[1] = shard[column]
        if i32(call_c(probe[0], i64(probe.ctypes.data) + 8)):
            return False
    return True


@helper
def _locate(
    indices: Array,
    starts: Array,
    shards: Array,
    probe: Array,
    width: int,
    jobs: Array,
    members: Array,
) -> int:
    """Fill ``members[row, job]`` from the sidecars, unless some index lies in no open shard."""
    probed = u64(0) if probe[0] else ~u64(0)
    for row in range(len(indices)):
        shard = _shard_of(starts, indices[row])
        if shards[shard, TAR] == 0 or not 0 <= indices[row] < starts[-1]:
            return NOT_OPEN
        if not probed >> u64(shard % MOST_PROBED) & u64(1):
            probed |= u64(1) << u64(shard % MOST_PROBED)
            if not _is_whole(shards[shard], probe):
                return CHANGED - row
        records = shards[shard, RECORDS] + (indices[row] - starts[shard]) * width * _RECORD_BYTES
        members[row, 0, ADDRESS], members[row, 0, SIZE] = shard, records
    # A loop of its own, so that many of these cache misses are in flight at once.
    for row in range(len(indices)):
        if row + 2 * _ROWS_AHEAD < len(indices):
            prefetch(members[row + 2 * _ROWS_AHEAD, 0, SIZE])
            prefetch(shards[members[row + 2 * _ROWS_AHEAD, 0, ADDRESS], STAMP_AT])
        shard, records = members[row, 0, ADDRESS], members[row, 0, SIZE]
        for job in range(len(jobs)):
            record = records + jobs[job, PLACE] * _RECORD_BYTES
            first, second = load64(record), load64(record + 8)
            address, size = (
                shards[shard, TAR] + i64(first & ALL_ONES) * BLOCK,
                i64(first >> u64(32)),
            )
            if address + size > shards[shard, TAR_END] + PAGESIZE:
                return CHANGED - row
            members[row, job, ADDRESS], members[row, job, SIZE] = address, size
            members[row, job, CHECKSUM] = second & ALL_ONES
            members[row, job, CODEC] = second >> u64(32)
        # A copy over a set would bring records and members that agree with each other.
        if i64(load64(shards[shard, STAMP_AT])) != shards[shard, STAMP]:
            return CHANGED - row
    return DONE


@inlined
def _parse_decimal(address: int, size: int, target: int) -> bool:
    while size and load8(address + size - 1) in (10, 13, 32):
        size -= 1
    negative = size > 0 and load8(address) == 45
    value = u64(0)
    for at in range(address + negative, address + size):
        digit = u64(load8(at)) - u64(48)
        if digit > u64(9):
            return False
        value = value * u64(10) + digit
    store64(target, u64(0) - value if negative else value)
    return size > negative


@helper
def _gather(members: Array, jobs: Array, verify: bool) -> int:
    """Carry out the jobs on members that have been located."""
    rows, width = members.shape[:2]
    output_bytes = 0
    for job in range(width):
        output_bytes += rows * jobs[job, ROW_BYTES]
    outgrows_caches = output_bytes > _CACHE_BYTES
    for row in range(rows):
        for job in range(width):
            later = row + _ROWS_AHEAD
            if later < rows:
                for line in range(0, min(members[later, job, SIZE], _PREFETCHED_BYTES), _LINE):
                    prefetch(members[later, job, ADDRESS] + line)
            address, size = members[row, job, ADDRESS], members[row, job, SIZE]
            upcoming = members[min(row + 1, rows - 1), job, ADDRESS]
            action, row_bytes = jobs[job, ACTION], jobs[job, ROW_BYTES]
            target = jobs[job, TARGET] + row * row_bytes
            copied = row_bytes if action == COPY_TAIL else 0
            skipped = size - copied
            if skipped < 0:
                return row * width + job
            if verify:
                if size < _SHORT_MEMBER:
                    state = feed_few(ALL_ONES, address, size)
                    if copied:
                        copy_bytes(target, address + skipped, copied)
                else:
                    state = feed(ALL_ONES, address, skipped, i64(0), upcoming, i64(0))
                    streams = outgrows_caches and (target | row_bytes) % _LINE == 0
                    state = feed(state, address + skipped, copied, target, upcoming, i64(streams))
                if i64(state ^ ALL_ONES) != members[row, job, CHECKSUM]:
                    return row * width + job
            elif copied:
                copy_bytes(target, address + skipped, copied)
            if action == PARSE_DECIMAL and not _parse_decimal(address, size, target):
                return row * width + job
    finish_streaming(0)
    return DONE


@kernel
def locate_and_gather(
    indices: Array,
    starts: Array,
    shards: Array,
    probe: Array,
    width: int,
    jobs: Array,
    members: Array,
    verify: bool,
    phases: int,
) -> int:
    """Usually both in one call, since taking the GIL back between them may mean a long wait."""
    outcome = (
        _locate(indices, starts, shards, probe, width, jobs, members) if phases & LOCATE else DONE
    )
    return _gather(members, jobs, verify) if phases & GATHER and outcome == DONE else outcome


def new_probe() -> Array:
    """A C function, and then room for its arguments."""
    function, advice = page_probe()
    return np.array([function, 0, 1, advice, *[0] * (C_ARGUMENTS - 3)], np.int64)


def gather_located(members: Array, jobs: Array, verify: bool) -> int:
    none = np.zeros(0, np.int64)
    return locate_and_gather(none, none, none.reshape(0, 6), none, 0, jobs, members, verify, GATHER)
