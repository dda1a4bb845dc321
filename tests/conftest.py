import os

# Some hosts set years here to mean no limit, and the hub's client then overflows whenever it opens a connection.
# The client reads this when it is imported.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "300"

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.runs import write_run

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined, so before any is imported

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")
torch.set_num_threads(1)  # tests run side by side


@pytest.fixture(scope="session")
def config_file(tmp_path_factory):
    return write_run(tmp_path_factory.mktemp("data"))
