"""Published encoders read their weights only when they work."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import pretrained, runs
from support.wan import scaled_down, write_wan

import cineloom
from cineloom import AUTO_ENCODER, EMBEDDER
from cineloom.modules.pretrained.deferred import PublishedEncoder
from cineloom.utils.errors import UserError
from cineloom.utils.resident import Resident
from cineloom.utils.weights import deferring_weights, state_digest

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    return write_wan(tmp_path_factory.mktemp("wan"))


@pytest.fixture
def loads(monkeypatch):
    """The encoders that have read their weights, by class."""
    names, load = [], PublishedEncoder.load_deferred
    monkeypatch.setattr(
        PublishedEncoder, "load_deferred", lambda self: (names.append(type(self).__name__), load(self))
    )
    return names


def change_a_weight(folder):
    (file,) = folder.glob("*.safetensors")
    state = {name: tensor.clone() for name, tensor in load_file(file).items()}
    state[max(state)] += 1
    file.unlink()
    save_file(state, file, metadata={"format": "pt"})


def published(kind, wan, folder):
    if kind == "wan":
        return AUTO_ENCODER, {"type": "AutoencoderKLWan", "pretrained": str(wan)}
    if kind == "umt5":
        return EMBEDDER, {"type": "T5Embedder", "pretrained": str(wan), "dtype": "bf16"}
    if kind == "clip":
        pretrained.write_clip(folder)
        return EMBEDDER, {"type": "CLIPEmbedder", "pretrained": str(folder)}
    if kind == "kl file":
        pretrained.write_ldm_checkpoint(folder / "sd.ckpt")
        return AUTO_ENCODER, {"type": "AutoencoderKL", "pretrained": str(folder / "sd.ckpt")}
    pretrained.vae().save_pretrained(folder)
    return AUTO_ENCODER, {"type": "AutoencoderKL", "pretrained": str(folder)}


@pytest.mark.parametrize("kind", ["wan", "umt5", "clip", "kl", "kl file"])
def test_a_deferred_encoder_loads_into_what_a_user_would_build(kind, wan, tmp_path):
    registry, spec = published(kind, wan, tmp_path)
    direct = registry.build(spec)
    with deferring_weights():
        deferred = registry.build(spec)
    assert all(p.is_meta for p in deferred.parameters()) and not any(p.is_meta for p in direct.parameters())
    resident = Resident.of(deferred, CPU)
    if registry is AUTO_ENCODER:
        assert deferred.sample_latents(torch.ones(1, 8, 1, 2, 2)).isfinite().all()
    else:
        assert resident.example(["a"]).tokens.shape == direct(["a"]).tokens.shape
    assert not resident.is_loaded

    resident.offloads = resident.drops = True
    generator = torch.get_rng_state()
    with resident.working():
        assert state_digest(deferred) == state_digest(direct)
    assert not resident.is_loaded and torch.equal(torch.get_rng_state(), generator)
    exported = registry.build(spec | {"pretrained": str(deferred.save_weights(tmp_path / "out"))})
    assert state_digest(exported) == state_digest(direct)


def test_weights_that_change_in_mid_run_are_refused_but_touched_ones_are_not(wan, tmp_path):
    folder = shutil.copytree(wan, tmp_path / "wan")
    with deferring_weights():
        resident = Resident.of(EMBEDDER.build({"type": "T5Embedder", "pretrained": str(folder)}), CPU)
    resident.digest(lambda signature: None)
    resident.encoder.drop_deferred()
    (folder / "text_encoder/config.json").touch()
    resident.load()
    resident.encoder.drop_deferred()
    change_a_weight(folder / "text_encoder")
    with pytest.raises(UserError, match="text_encoder: the weights there have changed"):
        resident.load()


def test_offloaded_the_texts_come_first_and_a_resume_reads_no_embedder(wan, clips, tmp_path, loads):
    folder, seen = shutil.copytree(wan, tmp_path / "wan"), []

    @cineloom.HOOK.register_class()
    class SeesTheEmbedder(cineloom.Hook):
        def after_step(self, training):
            seen.append(training.task.encoders.embedder.is_loaded)

    settings = scaled_down(tmp_path / "run", clips, folder) | {"train.offload_encoders": True}
    settings |= {"preview": {"every": 2, "count": 1, "prompts": ["new words"]}, "task.negative_prompt": "bad"}
    del settings["preview.every"]
    cineloom.train("wan_lora", settings | {"train.steps": 2, "hooks": [{"type": "SeesTheEmbedder"}]})
    assert sorted(loads) == ["AutoencoderKLWan", "T5Embedder"] and seen == [False, False]
    direct = EMBEDDER.build({"type": "T5Embedder", "pretrained": str(folder)})
    assert runs.latest(tmp_path / "run").info["frozen"]["embedder"] == state_digest(direct)

    loads.clear()
    cineloom.train("wan_lora", settings)
    assert loads == ["AutoencoderKLWan"]
    change_a_weight(folder / "text_encoder")
    with pytest.raises(UserError, match=r"embedder: the weights from .* are not those"):
        cineloom.train("wan_lora", settings | {"train.steps": 5})
