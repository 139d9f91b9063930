import os
from pathlib import Path

import pytest
from hypothesis import settings

# Bit-exact comparisons need one thread count everywhere, and the suite runs several processes at once.
os.environ["OMP_NUM_THREADS"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    import torch

    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session")
def shared_data():
    folder = os.environ.get("STEPKEEL_TEST_DATA")
    if not folder:
        pytest.skip("set STEPKEEL_TEST_DATA to a folder of the real test data")
    return Path(folder)
