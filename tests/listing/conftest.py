import pytest

from cineloom.modules.datasets.listing import read_listing


@pytest.fixture
def write(tmp_path):
    """Writes {name: text or bytes} into the test's folder, and returns the folder."""

    def write_files(files):
        for name, content in files.items():
            path = tmp_path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path

    return write_files


@pytest.fixture(scope="session")
def samples():
    """Reads a source as a list of (name, captions)."""

    def read_samples(path, **keys):
        listing = read_listing(path, **keys)
        return [(listing.name(row), listing.captions(row)) for row in range(len(listing))]

    return read_samples
