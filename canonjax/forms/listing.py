"""The ways to share the states of a model among its outputs."""

import itertools
import math

from canonjax.arrays import as_count
from canonjax.forms.canonical import as_order

MAX_LISTED = 5_000_000  # indices in all: structures times outputs


def count_structures(order: int, outputs: int, *, allow_zero: bool = True) -> int:
    """How many tuples `structures` lists."""
    order, outputs = as_order(order), as_count("outputs", outputs)
    return math.comb(order - 1 + (outputs if allow_zero else 0), outputs - 1)


def structures(order: int, outputs: int, *, allow_zero: bool = True) -> list[tuple[int, ...]]:
    """Every tuple of indices, one for each output, that adds up to the order; the first output's longest first."""
    count = count_structures(order, outputs, allow_zero=allow_zero)
    if count * outputs > MAX_LISTED:
        raise ValueError(
            f"order {order} with {outputs} outputs has more than {MAX_LISTED // outputs} structures, the limit for "
            "a list: use count_structures, or ranked_indices for the best ones of a system"
        )
    order, outputs = int(order), int(outputs)
    if allow_zero:
        cuts = list(itertools.combinations_with_replacement(range(order + 1), outputs - 1))
    else:
        cuts = list(itertools.combinations(range(1, order), outputs - 1))
    return [tuple(end - start for start, end in itertools.pairwise((0, *cut, order))) for cut in reversed(cuts)]
