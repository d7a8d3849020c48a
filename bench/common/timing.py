"""Wall-clock timing on the CPU. It does not import torch, so workers without torch can use it."""

import time


def measure_seconds(function, *arguments):
    start_time = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_time
