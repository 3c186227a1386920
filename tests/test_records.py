import sys

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from canonjax.records import Labels, as_records, driving_inputs


@pytest.mark.parametrize(
    ("y", "lengths", "outputs", "several"),
    [
        ([1, 2, 3], [3], 1, False),
        ([[1, 2], [3, 4], [5, 6]], [3], 2, False),
        (np.ones((3, 2), np.float32), [3], 2, False),
        (np.ones((2, 3, 1), int), [3, 3], 1, True),
        ([np.ones(3), np.ones(5)], [3, 5], 1, True),
        ([np.ones((3, 2))], [3], 2, True),
        ([[[1], [2]], [[3]]], [2, 1], 1, True),
    ],
)
def test_each_way_of_giving_records(y, lengths, outputs, several):
    records = as_records(y)
    assert (records.lengths, records.several, records.labels) == (lengths, several, Labels.numbered(outputs, 0))
    assert records.y[0].dtype == np.float64 and records.u[0].shape == (lengths[0], 0)


def test_masked_values_are_missing_and_one_input_is_shared():
    records = as_records([np.ma.array([1, 2], mask=[0, 1]), np.ones(2)], [5, 6])
    assert_array_equal(records.y[0][:, 0], [1, np.nan])
    assert_array_equal(records.u, [[[5], [6]]] * 2)


@pytest.mark.parametrize(
    ("y", "u", "message"),
    [
        ([], None, "y has shape"),
        ([[1, 2], [3]], None, "y must be a rectangular"),
        ([1j, 2], None, "real numbers"),
        ([1, np.inf], None, "y is inf in row 1"),
        ([np.ones(2)] * 2, [np.ones(2), np.array([0, np.nan])], "record 1: u is nan in row 1"),
        (np.ones((5, 1)), np.ones((1, 5)), "transposed"),
        ([np.ones((2, 1)), np.ones((2, 2))], None, r"y\[1\] has shape"),
        (np.ones((2, 3, 1)), np.ones((3, 3, 1)), "u holds 3 records"),
    ],
)
def test_bad_records_are_explained(y, u, message):
    with pytest.raises(ValueError, match=message):
        as_records(y, u)


def test_delayed_inputs_start_at_rest():
    u, offset = np.arange(9.0).reshape(3, 3), np.ones(3)
    expected = [[-1, 0, 0], [2, 0, 0], [5, 3, 0]]
    assert_array_equal(driving_inputs(u, offset, (0, 1, 7)), expected)
    assert_array_equal(jax.jit(lambda u: driving_inputs(as_records(u, u).u[0], offset, (0, 1, 7)))(u), expected)


def test_arrays_need_no_pandas(monkeypatch):
    for module in ("pandas", "canonjax.frames"):
        monkeypatch.setitem(sys.modules, module, None)
    assert as_records([np.ones(2)], [1, 2]).lengths == [2]
