import pytest

import opgraph as og


@pytest.fixture
def program():
    """A new program, which ops go into for the length of the test."""
    with og.program_guard(og.Program()) as program:
        yield program
