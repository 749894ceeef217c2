"""A few published architectures. `make test-models` has the others."""

import pytest
from peers.pytorch.architectures import ARCHITECTURES, QUICK
from peers.pytorch.whole_models import assert_imports


@pytest.mark.filterwarnings("ignore:the program leaves out the DynamicCache")
@pytest.mark.parametrize("name", QUICK)
def test_architecture(name, tmp_path):
    assert_imports(ARCHITECTURES[name], tmp_path)
