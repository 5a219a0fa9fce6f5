"""Python runs this first in each interpreter that ``tests.support.python`` starts.

torch and the trainers import millions of lasting objects. Searching them for garbage, again and
again while they load and several times at exit, is a quarter of a short program's time.
"""

import atexit
import gc
import os
import warnings

gc.set_threshold(100_000, 50, 100)
atexit.register(gc.freeze)

if os.environ.get("FEEDLINE_TESTS_ARE_STRICT"):
    import feedline

    warnings.simplefilter("error", feedline.FeedlineWarning)
