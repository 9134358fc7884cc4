"""Rows against a plain list of tuples."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowsim.record.rows import Rows

tables = st.lists(st.tuples(st.integers(), st.none() | st.text(max_size=2)), max_size=6)


@given(tables, tables, st.slices(8))
def test_rows_so_far_read_as_a_list_however_many_follow(expected, later, part):
    growing = Rows(2)
    growing.values.extend(value for row in expected for value in row)
    rows = growing.so_far()
    growing.values.extend(value for row in later for value in row)

    assert list(growing) == expected + later
    assert rows == expected
    assert rows != [*expected, (0, None)]
    assert rows[part] == expected[part]
    assert [rows[index] for index in range(-len(rows), len(rows))] == expected * 2
    assert rows.column(1) == [row[1] for row in expected]
    with pytest.raises(IndexError):
        rows[len(expected)]
