import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def outside_data():
    """The folder of public test data that the project does not ship."""
    folder = os.environ.get("CINELOOM_TEST_DATA")
    if not folder:
        pytest.skip("CINELOOM_TEST_DATA does not name a folder of outside test data")
    return Path(folder).resolve()
