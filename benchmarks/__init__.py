"""Feedline beside its peers. Run ``make bench``; ``docs/benchmarks.md`` has the method."""

import os

# Set before any peer is imported: none of them may call home.
os.environ.setdefault("LITDATA_DISABLE_VERSION_CHECK", "1")
os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")
