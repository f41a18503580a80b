import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = pytest.mark.long


def printed(name, *arguments):
    command = [sys.executable, str(EXAMPLES / name), "--devices", "2", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_keras_reaches_its_accuracy(tmp_path):
    output = printed("keras_fit.py", "--output", tmp_path / "digits.keras")
    assert float(re.search(r"Test accuracy: (\S+)%", output)[1]) >= 95


def test_the_trainer_learns_its_text(tmp_path):
    output = printed("transformers_trainer.py", "--output", tmp_path)
    # Guessing among 256 bytes gives 5.5.
    assert float(re.search(r"Loss: (\S+)", output)[1]) <= 2.5
