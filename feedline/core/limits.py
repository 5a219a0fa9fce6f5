"""What a file or an argument may ask of us. Each is well above real use; past it we refuse."""

EXTENDED_HEADER_BYTES = 2**20
NAME_BYTES = 4096
MEMBER_BYTES = 2**32 - 1
FIELDS = 256
DECOMPRESSED_MEMBER_BYTES = 2**30
DECOMPRESSED_SHARD_BYTES = 2**35
#: Of a line of a text table, and of a cell.
CELL_CHARACTERS = 2**27
JSON_DEPTH = 100
IMAGE_PIXELS = 2**27
INDEX_BYTES = 2**30
SHARD_BYTES = 2**41
SHARDS = 10**6

#: Of a batch's rows, and of a job's ranks.
COUNT = 2**31 - 1
#: Over all epochs.
POSITION = 2**63 - 1
WORKER_PROCESSES = 1024
