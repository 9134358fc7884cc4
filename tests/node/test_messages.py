import declarations


def test_the_javascript_is_checked_against_the_messages_that_python_defines():
    """If this fails, run tests/node/declarations.py."""
    assert declarations.PATH.read_text() == declarations.declarations()
