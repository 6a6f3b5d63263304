"""Work that is shared among the cores comes back in order, and none of it is left running."""

import threading
import time

import pytest
from support import internals


@pytest.mark.parametrize("count", [1, 2, 3])
def test_results_come_in_order_and_few_are_made_ahead(count):
    made = []

    def items():
        for k in range(9):
            made.append(k)
            yield k

    for k, (item, result) in enumerate(internals.side_by_side(lambda a: a * a, items(), count)):
        assert (item, result) == (k, k * k)
        assert len(made) <= k + count
    assert k == 8


def test_the_next_item_is_worked_on_while_the_caller_has_a_result():
    begun = [threading.Event() for _ in range(3)]
    results = internals.side_by_side(lambda k: begun[k].set(), iter(range(3)), 2)
    assert [next(results)[0], next(results)[0]] == [0, 1]
    assert begun[2].wait(30)


def test_an_error_comes_once_the_other_work_has_ended():
    ended = []

    def work(k):
        if k == 1:
            raise MemoryError
        time.sleep(0.05)
        ended.append(k)

    with pytest.raises(MemoryError):
        list(internals.side_by_side(work, iter(range(9)), 2))
    assert ended == [0, 2]
