import pytest
from support.wan import write_wan


@pytest.fixture(scope="session")
def wan(tmp_path_factory):
    return write_wan(tmp_path_factory.mktemp("wan"), num_layers=4)
