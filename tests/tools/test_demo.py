"""The demo, as `make demo` runs it."""

import re
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "examples" / "digits.py"


def test_the_saved_classifier_reaches_96_percent():
    said = subprocess.check_output([sys.executable, "-P", SCRIPT], encoding="utf-8")
    right, total = map(int, re.search(r"accuracy: .* \((\d+) of (\d+) images", said).groups())
    assert "$ opgraph train untrained.opg --feed x=train.csv:" in said
    assert "$ opgraph run " in said
    assert total == 450
    assert right / total >= 0.96
