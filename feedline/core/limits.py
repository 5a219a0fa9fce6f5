"""What a shard may ask of us. Each is well above real use; past it we refuse at once."""

EXTENDED_HEADER_BYTES = 2**20
NAME_BYTES = 4096
MEMBER_BYTES = 2**32 - 1
FIELDS = 256
DECOMPRESSED_MEMBER_BYTES = 2**30
DECOMPRESSED_SHARD_BYTES = 2**35
IMAGE_PIXELS = 2**27
INDEX_BYTES = 2**30
SHARDS = 10**6
