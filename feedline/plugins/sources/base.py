"""What the built-in sources share."""

import numpy as np

from feedline.contract.traits import SourceHints
from feedline.core.batch import Batch, Indices, Sample, samples_of


class BuiltinSource(SourceHints):
    """A source that is written in terms of ``read``, whose batches are newly made."""

    thread_safe = True
    returns_copies = True

    def __len__(self) -> int:
        raise NotImplementedError

    def read(self, indices: Indices) -> Batch:
        raise NotImplementedError

    def __getitem__(self, index: int) -> Sample:
        return next(samples_of(self.read(np.array([range(len(self))[index]]))))
