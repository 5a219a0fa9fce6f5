"""Finding out whether threads deliver steps faster than the caller's own thread does.

Work that holds the interpreter's lock gains nothing from threads, and pays for handing it over.
Yet beside a busy training loop they still hide it. Only a trial can tell.
"""

import math
from dataclasses import dataclass

_STINT_READS, _STINT_SECONDS = 12, 0.06
# Cores that the workers keep busy. Below, they wait for the loop or the disk; above, they pay off.
_DOUBTFUL_CORES = 0.6, 1.6
_LEAST_PATIENCE, _MOST_PATIENCE = 3, 50
#: Trials of the slower way may take about this share of the time.
_TRIAL_SHARE = 0.01
# One trial on a shared machine may be off by a third, so the earlier ones count too.
_TRIAL_WEIGHT = 0.3
# A stint so much slower than the next of its kind went on something else, like opening files.
_DISTURBED = 1.5
_MOST_GAIN = 0.5


@dataclass
class _Stint:
    """Consecutive reads that are timed together, all with threads or all without."""

    reads: int = 0
    steps: int = 0
    seconds: float = 0
    busy_seconds: float = 0


class Pacer:
    """Sets ``uses_threads``. Now and then it tries the other way for one stint, and compares."""

    def __init__(self) -> None:
        self.uses_threads = True
        self._stint = _Stint()
        #: Stints until the next trial. The first is slowed by loading kernels and opening files.
        self._patience = 2
        #: The logarithm of how much faster threads have been, over the trials.
        self._gain = 0.0
        #: The seconds a step in the stint before a trial, and then in the trial.
        self._timings: list[float] = []

    def note(self, steps: int, seconds: float, busy_seconds: float) -> None:
        """A read was delivered ``seconds`` after the last, and took so much processor time."""
        stint = self._stint
        stint.reads += 1
        stint.steps += steps
        stint.seconds += seconds
        stint.busy_seconds += busy_seconds
        if stint.reads >= _STINT_READS and stint.seconds >= _STINT_SECONDS and stint.steps:
            self._stint = _Stint()
            self._judge(stint.seconds / stint.steps, stint.busy_seconds / stint.seconds)

    def _judge(self, step_seconds: float, busy_cores: float) -> None:
        """A trial lies between two stints of the usual way, so that warming up favours neither."""
        if not self._timings:
            self._patience -= 1
            if self.uses_threads and not _DOUBTFUL_CORES[0] < busy_cores < _DOUBTFUL_CORES[1]:
                # Another program may take a core for a moment, so doubt has to last.
                self._patience = max(self._patience, _LEAST_PATIENCE)
            if self._patience > 0:
                return
        self._timings.append(step_seconds)
        if len(self._timings) < 3:
            self.uses_threads = not self.uses_threads
            return
        (before, trial, after), self._timings = self._timings, []
        usual = after if before > _DISTURBED * after else (before + after) / 2
        gain = math.log(trial / usual) * (1 if self.uses_threads else -1)
        gain = min(max(gain, -_MOST_GAIN), _MOST_GAIN)
        self._gain += _TRIAL_WEIGHT * (gain - self._gain)
        self.uses_threads = self._gain >= 0
        # What is won by luck, or by a change in the loop, is soon put to the test again. Threads
        # are trusted sooner, since they can lose only a little and win a core each.
        margin = min(abs(gain), abs(self._gain)) if gain * self._gain > 0 else 0
        if self.uses_threads:
            margin = max(margin, gain)
        self._patience = min(max(round(margin / _TRIAL_SHARE), _LEAST_PATIENCE), _MOST_PATIENCE)
