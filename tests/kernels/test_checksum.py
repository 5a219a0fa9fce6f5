import google_crc32c
import numpy as np
import pytest

from feedline.kernels.crc32c import crc32c
from tests.support import python

pytestmark = pytest.mark.kernels

DATA = np.random.default_rng(0).bytes(10_000)


def test_crc32c_equals_googles_at_every_length_and_alignment():
    for size in [*range(1600), 9_000]:
        piece = np.frombuffer(DATA, np.uint8)[size % 9 :][:size]
        assert crc32c(piece) == google_crc32c.value(piece.tobytes())
    assert crc32c(DATA[777:], crc32c(DATA[:777])) == google_crc32c.value(DATA)


@pytest.mark.slow
def test_a_processor_without_the_instruction_agrees(tmp_path):
    code = (
        "import sys; from feedline.kernels import crc32c as c;"
        "print(c._feed_word is c._feed_word_by_table, c.crc32c(open(sys.argv[1], 'rb').read()))"
    )
    (tmp_path / "data").write_bytes(DATA)
    env = {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    printed = python("-c", code, tmp_path / "data", env=env).stdout
    assert printed.split() == ["True", str(google_crc32c.value(DATA))]
