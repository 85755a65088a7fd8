import pytest
from support.jobs import decode_here


@pytest.fixture
def decoding_in_process(decoder_processes, monkeypatch):
    """For tests whose subject is not the decoder, which takes a while to start."""
    monkeypatch.setattr("cineloom.utils.media.decoder.Decoder._call", decode_here)
