"""A released run whose data now makes other rows continues, and says so."""

import json
import shutil

import pytest
from support import jobs

NOTICE = "The first release began this run"


@pytest.fixture
def spanned(work):
    """The stopped run of the release, and a listing with spans that stands for the folder that it read."""
    shutil.copytree(work / "stopped/ddp", work / "runs/ddp", symlinks=True)
    clips = sorted((work / "clips").glob("*.mp4"))
    records = ({"path": c.name, "caption": c.with_suffix(".txt").read_text(), "start": 0.125} for c in clips)
    (work / "clips/metadata.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return lambda *overrides: (
        jobs.run("train", "--cfg", "ddp.yaml", "log.report=false", *overrides, cwd=work).err
    )


def test_it_names_what_differs_once(spanned):
    said = spanned("train.steps=5")
    assert "Resuming from step 4" in said and NOTICE in said and "is that span of its file" in said
    assert NOTICE not in spanned("train.steps=5")


def test_a_finished_one_says_so_and_is_not_refused(spanned):
    assert NOTICE in spanned("train.steps=4")


def test_with_spans_switched_off_it_reads_as_it_did(spanned):
    said = spanned("train.steps=5", "data.path={path: clips, spans: false}")
    assert "Resuming from step 4" in said and NOTICE not in said and "listing has changed" not in said
