import pytest

from cineloom.tools.cli import main


@pytest.fixture
def prepare(tmp_path, capsys):
    """Runs the command in this process, from `raw` to `out`, and gives what it printed."""

    def run(*options, raw=tmp_path / "raw", out=tmp_path / "out", captioner="none", expect=0):
        capsys.readouterr()
        code = main([*map(str, ("prepare", raw, "--out", out, "--captioner", captioner, *options))])
        printed = "".join(capsys.readouterr())
        assert code == expect, printed
        return printed

    return run
