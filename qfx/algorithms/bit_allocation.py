"""A greedy knapsack that chooses one format for each weight, to minimize the total loss within a size budget."""

import heapq
from collections.abc import Hashable, Sequence
from typing import NamedTuple


class AllocationOption(NamedTuple):
    size: int
    loss: float


def allocate_bits(options: Sequence[Sequence[AllocationOption]], size_budget: float) -> list[int]:
    """Returns an index into each weight's `options`.

    Every weight starts at its smallest option. Upgrades that fit are applied in order of loss reduction per unit size.
    """
    indices = [choices.index(min(choices)) for choices in options]
    remaining_size = size_budget - sum(choices[index].size for choices, index in zip(options, indices, strict=True))
    upgrades: list[tuple[float, int, int, int]] = []  # a heap of (loss slope, weight index, old index, new index)

    def push_upgrades(weight_index: int) -> None:
        current = options[weight_index][indices[weight_index]]
        for index, option in enumerate(options[weight_index]):
            if option.size > current.size and option.loss <= current.loss:
                slope = (option.loss - current.loss) / (option.size - current.size)
                heapq.heappush(upgrades, (slope, weight_index, indices[weight_index], index))

    for weight_index in range(len(options)):
        push_upgrades(weight_index)
    while upgrades:
        _, weight_index, old_index, new_index = heapq.heappop(upgrades)
        added_size = options[weight_index][new_index].size - options[weight_index][old_index].size
        if indices[weight_index] == old_index and added_size <= remaining_size:
            indices[weight_index], remaining_size = new_index, remaining_size - added_size
            push_upgrades(weight_index)
    return indices


def allocate_shared_bits(
    options: Sequence[Sequence[AllocationOption]], group_keys: Sequence[Hashable], size_budget: float
) -> list[int]:
    """Like `allocate_bits`, but weights with equal `group_keys` get the same index."""
    groups: dict[Hashable, list[Sequence[AllocationOption]]] = {}
    for key, choices in zip(group_keys, options, strict=True):
        groups.setdefault(key, []).append(choices)
    totals = [
        [
            AllocationOption(sum(option.size for option in column), sum(option.loss for option in column))
            for column in zip(*members, strict=True)
        ]
        for members in groups.values()
    ]
    indices = dict(zip(groups, allocate_bits(totals, size_budget), strict=True))
    return [indices[key] for key in group_keys]
