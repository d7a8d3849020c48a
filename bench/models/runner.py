"""The interface that the benchmark calls in each contender's worker process."""

import abc

import numpy as np

from ..common import resident_memory
from ..common.timing import measure_seconds


def create_token_ids(batch_size, length):
    """Returns seeded token IDs below 500, so that they are equal for all contenders and valid in any vocabulary."""
    return np.random.default_rng(0).integers(100, 500, (batch_size, length))


class Runner(abc.ABC):
    @abc.abstractmethod
    def load_model(self): ...

    @abc.abstractmethod
    def quantize_model(self): ...

    @abc.abstractmethod
    def prepare_workload(self, batch_size, prompt_length, new_token_count):
        """Compiles and warms up for a workload, before it is timed."""

    @abc.abstractmethod
    def generate_tokens(self, batch_size, prompt_length, new_token_count): ...

    @abc.abstractmethod
    def count_weight_bytes(self):
        """Returns the bytes of weights that one decode step reads, or None if that is unknown."""

    def measure_method(self, method, *arguments):
        """Returns the seconds that one call of `method` takes."""
        return measure_seconds(getattr(self, method), *arguments)

    def get_peak_rss_bytes(self):
        return resident_memory.get_peak_rss_bytes()

    def reset_peak_rss(self):
        resident_memory.reset_peak_rss()
