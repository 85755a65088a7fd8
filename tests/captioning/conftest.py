import pytest
from support import captioners


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    """Plain colours, with captions of unequal lengths. Tests must not change them."""
    return captioners.write_pictures(tmp_path_factory.mktemp("pictures"))


@pytest.fixture(scope="session")
def vit(tmp_path_factory):
    return captioners.write_vit(tmp_path_factory.mktemp("vit"))
