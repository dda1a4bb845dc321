"""Find the ranks that keep the others waiting, from each rank's own work in each step."""

from collections import deque
from collections.abc import Sequence
from statistics import median_low

import numpy as np

# A rank is slow in a step if its work exceeds the median rank's by both of these shares.
SHARE_OF_USUAL_WORK = 0.1
SHARE_OF_STEP = 0.05
WINDOW = 20  # steps
SLOW_STEPS_TO_NAME = 18
SLOW_STEPS_TO_CLEAR = 2  # far fewer, so that a rank near the limit is not named again and again
MOST_NAMED_AT_ONCE = 8


class Stragglers:
    def __init__(self, nodes: Sequence[str]) -> None:
        """`nodes` has each rank's node."""
        self._nodes = nodes
        self._work: deque[np.ndarray] = deque(maxlen=WINDOW)
        self._was_slow: deque[np.ndarray] = deque(maxlen=WINDOW)
        self._is_named = np.zeros(len(nodes), bool)

    def watch(self, work: Sequence[float], step_seconds: float) -> list[str]:
        """Take each rank's seconds of work in a step. Returns lines about the ranks that became slow, or recovered."""
        usual = median_low(work)  # of two ranks, that is the faster
        margin = max(SHARE_OF_USUAL_WORK * usual, SHARE_OF_STEP * step_seconds)
        self._work.append(np.array(work))
        self._was_slow.append(self._work[-1] > usual + margin)

        slow_steps = np.sum(self._was_slow, axis=0)
        fell_behind = np.flatnonzero(~self._is_named & (slow_steps >= SLOW_STEPS_TO_NAME))
        recovered = np.flatnonzero(self._is_named & (slow_steps <= SLOW_STEPS_TO_CLEAR))
        self._is_named[fell_behind] = True
        self._is_named[recovered] = False

        lines = []
        if fell_behind.size:
            typical = np.median(self._work, axis=0)
            lines.append(
                f"slow: {self._places(fell_behind)}, with up to {typical[fell_behind].max():.3g} s of work a step "
                f"where the median rank has {median_low(typical):.3g} s"
            )
        if recovered.size:
            lines.append(f"no longer slow: {self._places(recovered)}")
        return lines

    def metrics(self) -> dict[str, float]:
        """The figures of the last step."""
        work = self._work[-1]
        return {
            "median_work_s": float(median_low(work)),
            "slowest_work_s": float(work.max()),
            "slowest_rank": int(work.argmax()),
        }

    def _places(self, ranks: np.ndarray) -> str:
        places = ", ".join(f"rank {rank} ({self._nodes[rank]})" for rank in ranks[:MOST_NAMED_AT_ONCE])
        others = ranks[MOST_NAMED_AT_ONCE:]
        if others.size:
            nodes = dict.fromkeys(self._nodes[rank] for rank in others)
            places += f" and {others.size} more on {', '.join(nodes)}"
        return places
