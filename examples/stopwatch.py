"""How the examples time a model."""

import statistics
import time
from collections.abc import Callable


def median_milliseconds(call: Callable[[], object], repeats: int = 9) -> float:
    """`call` must wait for its result."""
    time.sleep(0.3)  # lets the threads of whatever ran before stop spinning
    call()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)
