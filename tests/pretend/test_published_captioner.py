import json

from support import chat_models, pretend
from support.clips import write_clip


def test_a_published_captioner_predicts_on_the_device(tmp_path):
    model, clip = chat_models.write("smolvlm", tmp_path / "model"), write_clip(tmp_path / "a.mp4", 8)
    result = pretend.run("predict", model, clip, "device=cuda")
    assert json.loads(result.out)["output"] and result.peak_bytes > 0
