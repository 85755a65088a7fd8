"""Weights & Biases in its offline mode, read back from the log that `wandb sync` would upload."""

import json
import struct

from support import runs

OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
HEADER, BLOCK = 7, 32768


def records(path):
    """The file has LevelDB's log format: blocks of fragments, of which types 1 and 4 end a record."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, position, pending = path.read_bytes(), HEADER, b""
    while position + HEADER <= len(content):
        if (left := -position % BLOCK) and left < HEADER:
            position += left
            continue
        _, length, kind = struct.unpack_from("<IHB", content, position)
        pending += content[position + HEADER :][:length]
        position += HEADER + length
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def test_a_resumed_run_logs_its_config_curves_and_previews_under_one_id(clips, tmp_path):
    logged = ["hooks=[{type: wandb, project: tests}]", "preview={every: 4, count: 1}", "log.every=2"]
    env = OFFLINE | {f"WANDB_{name}_DIR": tmp_path / "home" for name in ("CONFIG", "CACHE", "DATA")}
    runs.train(tmp_path / "run", clips, *logged, "train.steps=2", env=env, ranks=2)
    runs.train(tmp_path / "run", clips, *logged, "train.steps=4", env=env)

    files = sorted((tmp_path / "run/wandb").glob("offline-run-*/*.wandb"))
    found = [record for file in files for record in records(file)]
    starts = [record.run for record in found if record.HasField("run")]
    assert len(files) == 2
    assert len({(start.run_id, start.project) for start in starts}) == 1
    config = {item.key: json.loads(item.value_json) for item in starts[0].config.update}
    assert config["model"]["type"] == "VideoDiT"

    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in found
    ]
    expected = [(line["step"], line["loss"]) for line in runs.metrics(tmp_path / "run")]
    assert [(row["step"], row["loss"]) for row in rows if "loss" in row] == expected
    assert [row["step"] for row in rows if "preview/0000" in row] == [1, 2, 4]


def test_without_the_package_the_run_is_refused_at_the_start(clips, tmp_path):
    (tmp_path / "hide.py").write_text("import sys\nsys.modules['wandb'] = None")
    overrides = [f"imports=[{tmp_path / 'hide.py'}]", "hooks=[{type: wandb}]"]
    assert (
        "Run: pip install wandb" in runs.train(tmp_path / "run", clips, *overrides, env=OFFLINE, expect=2).err
    )
