"""A student is sampled and exported alone, and its exports say how to sample it."""

import re

import numpy as np
import pytest
import torch
from safetensors import safe_open
from support import families

import cineloom
from cineloom import UserError
from cineloom.tools.cli import main
from cineloom.utils.seeding import derive_seed

BRIEF = {"device": "cpu", "train.steps": 1, "eval": None, "preview": None, "log.report": False}
BRIEF |= {"task.type": "dmd", "optimizer.lr": 0.03, "schedule": {"type": "constant", "warmup_steps": 0}}
BRIEF |= {"diffusion.sample_steps": 3, "ema": None}


def export(run, out, kind):
    assert main(["export", str(run), "--out", str(out), "--format", kind]) == 0
    return out


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_sampling_and_the_native_export_have_the_student_alone(source_run, tmp_path, lora, capsys):
    run = cineloom.train(
        "distill", BRIEF | {"run_dir": tmp_path / "run", "init_from": source_run, "lora": lora}
    )
    student, out = cineloom.load(run), export(run, tmp_path / "out", "native")
    assert list(student.networks) == ["model"] and not [*student.task.critic.parameters()]
    with pytest.raises(UserError, match="only in training"):
        student.task.generate_as_teacher(["clip"], [0])
    assert [path.name for path in out.rglob("*.safetensors")] == ["model.safetensors"]
    np.testing.assert_array_equal(cineloom.load(out).generate("clip"), student.generate("clip"))
    assert main(["evaluate", str(out)]) == 2 and "so give the run" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["wan21", "stable_diffusion"])
def test_the_stock_pipeline_gives_the_students_clips(pipeline_folder, clips, tmp_path, name):
    frames = 5 if name == "wan21" else 1
    data = {
        "path": clips,
        "resolution": [32, 32],
        "frame_lens": [frames],
        "sample_fps": [8],
        "num_workers": 0,
    }
    settings = {"run_dir": tmp_path / "run", "model.pretrained": pipeline_folder(name), "data": data}
    run = cineloom.train("distill", BRIEF | settings | {"train.precision": "fp32"})
    student, out = cineloom.load(run), export(run, tmp_path / "out", "diffusers")
    expected = student.generate("a red cat", as_float=True)

    call = re.search(r"pipeline\(prompt, (.*)\)", (out / "README.md").read_text())[1]
    assert call == "num_inference_steps=3, guidance_scale=1.0"
    with safe_open(out / "pytorch_lora_weights.safetensors", "pt") as file:
        assert (file.metadata()["sampling_steps"], file.metadata()["sampling_guidance"]) == ("3", "1.0")
    stock, generator = (
        families.open_stock(name, out),
        torch.Generator().manual_seed(derive_seed(0, "prompt", 0)),
    )
    options = {
        "num_inference_steps": 3,
        "guidance_scale": 1.0,
        "width": 32,
        "height": 32,
        "output_type": "np",
    }
    if name == "wan21":
        torch.set_rng_state(generator.get_state())  # it gives its scheduler no generator
        found = stock("a red cat", num_frames=frames, **options).frames
    else:
        found = stock("a red cat", generator=generator, **options).images[:, None]
    np.testing.assert_allclose(found, expected, atol=2e-3)
    assert expected.std() > 0.02
