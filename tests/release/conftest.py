import pytest
from support import first_release


@pytest.fixture
def work(tmp_path):
    """The release's working folder, in another place."""
    return first_release.unpack(tmp_path)
