import pytest

import opgraph as og
from opgraph.framework.types.dtypes import as_dtype


@pytest.fixture(params=["float16", "bfloat16"])
def half(request):
    return as_dtype(request.param)


@pytest.fixture
def program():
    with og.program_guard(og.Program(seed=3)) as program:
        yield program
