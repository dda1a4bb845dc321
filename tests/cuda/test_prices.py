"""No calculated price rises by over 2% above prices.json. docs/calculated.md says how to rewrite that file."""

import json
import subprocess
import sys
from importlib import metadata

import pytest

from tests.cuda.null_gpu import H100, HERE, ROOT, environment

PRICES = json.loads((HERE / "prices.json").read_text())
# These share their compiled graphs with a covering case of test_recipes.py, except for the one layer without MoDA.
COVERING = ("dsrn", "moda")
CASES = [pytest.param(name, marks=[pytest.mark.covering] * (name in COVERING)) for name in PRICES["calculated ms"]]


def run(*arguments, env=None):
    result = subprocess.run([sys.executable, "-m", *arguments], cwd=ROOT, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.skipif(metadata.version("torch").partition("+")[0] != PRICES["torch"], reason="priced under another torch")
@pytest.mark.parametrize("name", CASES)
def test_the_price_has_not_risen(name, tmp_path):
    run("benchmarks.calculated", name, "--check-prices", f"--out={tmp_path}")


@pytest.mark.covering
def test_no_matrix_product_is_free():
    run("benchmarks.calculated.check", env=environment(H100, 1))
