import traceback

import pytest

from flowsim.hosts.failures import users_traceback


def process(way):
    if way == "noted":
        error = ValueError("bad row")
        error.add_note("in row 7")
        raise error
    if way == "chained":
        raise ValueError("bad row") from KeyError("id")
    if way == "misspelt":
        return wayy  # noqa: F821
    return {}[way] if way == "key" else [][len(way)]


@pytest.mark.parametrize("way", ["key", "index", "noted", "chained", "misspelt"] * 2)
def test_a_traceback_is_as_python_formats_it_each_time(way):
    with pytest.raises((LookupError, ValueError, NameError)) as caught:
        process(way)
    expected = traceback.format_exception(None, caught.value, caught.tb.tb_next)
    assert users_traceback(caught.value) == "".join(expected)
