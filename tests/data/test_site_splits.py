"""Held-out sites and cross-validation folds."""

import jax
import numpy as np
import pandas as pd
import pytest

from hvi._data.site_data import SiteData
from hvi._data.splits import k_fold, split_sites

DATA = SiteData(np.arange(40.0), {}, site_ids=np.arange(40) + 100)
GROUPS = np.repeat(list("abcdefgh"), [10, 8, 6, 5, 4, 3, 2, 2])


def rows(data):
    np.testing.assert_array_equal(data.xM[:, 0] + 100, data.site_ids)
    return (data.site_ids - 100).tolist()


def test_split_is_a_seeded_partition():
    train, test = map(rows, split_sites(DATA, 0.25, key=3))
    assert len(test) == 10 and sorted(train + test) == list(range(40)) and train == sorted(train)
    for key in (jax.random.key(3), jax.random.PRNGKey(3), np.int64(3)):
        assert rows(split_sites(DATA, 0.25, key=key)[1]) == test
    assert rows(split_sites(DATA, 0.25, key=4)[1]) != test
    assert [len(split_sites(DATA, share, key=0)[1]) for share in (0.001, 0.999)] == [1, 39]


@pytest.mark.parametrize("key", range(3))
def test_groups_stay_together(key):
    folds = k_fold(DATA, 4, key=key, groups=GROUPS)
    for train, test in [*folds, split_sites(DATA, 0.3, key=key, groups=GROUPS)]:
        assert not set(GROUPS[rows(train)]) & set(GROUPS[rows(test)])
    assert sorted(len(test) for _, test in folds) == [9, 10, 10, 11]


def test_every_site_is_held_out_once():
    folds = k_fold(DATA, 3, key=0)
    assert sorted(i for _, test in folds for i in rows(test)) == list(range(40))
    assert sorted(len(test) for _, test in folds) == [13, 13, 14]
    assert all(sorted(rows(train) + rows(test)) == list(range(40)) for train, test in folds)


def test_explicit_folds_by_position_or_by_id():
    by_id = pd.Series(np.arange(40) % 5, pd.Index(DATA.site_ids, name="site"))[::-1]
    for folds in (np.arange(40) % 5, by_id, by_id.to_dict()):
        found = [rows(test) for _, test in k_fold(DATA, folds=folds)]
        assert found == [list(range(i, 40, 5)) for i in range(5)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: split_sites(DATA, 20, key=0), "between 0 and 1"),
        (lambda: split_sites(DATA.subset(0), 0.5, key=0), "at least 2 sites"),
        (lambda: k_fold(DATA, 1, key=0), "at least 2"),
        (lambda: k_fold(DATA, 5), "int seed"),
        (lambda: k_fold(DATA, 9, key=0, groups=GROUPS), "at least 9 groups"),
        (lambda: k_fold(DATA, 2, key=0, groups=GROUPS[1:]), "each of the 40 sites"),
        (lambda: k_fold(DATA, 2, key=0, groups={100: "a"}), r"no label for site\(s\) 101"),
        (lambda: k_fold(DATA, 3, folds=GROUPS), "8 distinct"),
    ],
)
def test_faults_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
