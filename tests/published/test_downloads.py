"""Models by their hub names: offline, refused, in other copies, and at a revision."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from support import pretrained, runs
from support.hub import Hub, serving

import cineloom
from cineloom import UserError
from cineloom.engine.setup.preflight import check_commits
from cineloom.modules.pretrained.hub import find, optional_json
from cineloom.modules.pretrained.weight_files import published_state
from cineloom.tools.cli import main

NAME = Hub.NAME


@pytest.fixture
def hub(tmp_path):
    with serving(tmp_path / "cache") as hub:
        yield hub


@pytest.fixture(params=["offline", "down"])
def cut_off(request, hub):
    """A function that takes the hub away."""
    from huggingface_hub import constants

    def cut():
        constants.HF_HUB_OFFLINE = request.param == "offline"
        hub.refusals[""] = (503, None)

    return cut


def parts():
    return {"vae": pretrained.vae(), "text_encoder": pretrained.clip()[0]}


def write_parts(folder, half=False, sharded=False):
    for name, part in parts().items():
        part, variant = (part.half(), "fp16") if half else (part, None)
        size = sum(parameter.nbytes for parameter in part.parameters()) * (0.6 if sharded else 2)
        part.save_pretrained(folder / name, variant=variant, max_shard_size=int(size))
    pretrained.clip()[1].save_pretrained(folder / "tokenizer")
    return folder


def assert_loads(name, half=False):
    for subfolder, part in parts().items():
        expected, source = (part.half().float() if half else part).state_dict(), find("key", name, subfolder)
        torch.testing.assert_close(source.load(type(part)).state_dict(), expected, rtol=0, atol=0)
        if subfolder == "vae":
            streamed = {key: tensor.float() + 0 for key, tensor in published_state(source, part).items()}
            torch.testing.assert_close(streamed, dict(expected), rtol=0, atol=0)
        else:
            assert source.load_tokenizer()("ab").input_ids == pretrained.clip()[1]("ab").input_ids


def test_a_cached_model_in_shards_loads_without_the_hub(hub, cut_off, tmp_path):
    folder = write_parts(tmp_path / "model", sharded=True)
    assert len(list(folder.glob("*/*.index.json"))) == 2
    hub.push(folder)
    assert_loads(NAME)
    cut_off()
    assert_loads(NAME)


@pytest.mark.parametrize("sharded", [False, True])
def test_a_repository_with_only_fp16_files_loads_and_streams(hub, tmp_path, sharded):
    hub.push(write_parts(tmp_path / "model", half=True, sharded=sharded))
    assert_loads(NAME, half=True)
    hub.refusals[""] = (503, None)
    assert_loads(NAME, half=True)


def test_only_the_main_copy_is_downloaded(hub, tmp_path):
    hub.push(write_parts(write_parts(tmp_path / "model"), half=True))
    assert_loads(NAME)
    assert not [path for path in hub.sent if "fp16" in path]


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_config_is_absent_only_if_the_hub_has_said_so(hub, cut_off, models, is_mirror):
    hub.push(models / "gpt2")
    if is_mirror:
        hub.refusals = dict.fromkeys(["text_encoder/config.json", "preprocessor_config.json"], (404, None))
    source = find("key", NAME, "text_encoder")
    assert optional_json(source, "", "preprocessor_config.json") is None
    cut_off()
    source = find("key", NAME, "text_encoder")
    assert optional_json(source, "", "preprocessor_config.json") is None
    with pytest.raises(UserError, match="cannot be downloaded"):
        optional_json(source, "", "processor_config.json")


@pytest.mark.parametrize(
    ("folder", "registry", "kind", "file"),
    [
        ("sd", "MODEL", "UNet2D", "scheduler_config.json"),
        ("vit", "EMBEDDER", "ViTEmbedder", "preprocessor_config.json"),
        ("sd", "EMBEDDER", "CLIPEmbedder", "tokenizer_config.json"),
        ("gpt2", "EMBEDDER", "Tokenizer", "tokenizer.json"),
    ],
)
def test_a_config_that_is_forbidden_is_an_error(hub, models, folder, registry, kind, file):
    hub.push(models / folder)
    hub.refusals[file] = (403, None)
    with pytest.raises(UserError, match=r"cannot be downloaded \(403"):
        getattr(cineloom, registry).build({"type": kind, "pretrained": NAME})


@pytest.mark.parametrize("status", [401, 403])
def test_a_gated_repository_says_to_accept_its_terms_and_log_in(hub, status):
    hub.refusals[""] = (status, "GatedRepo")
    with pytest.raises(UserError, match=f"key: '{NAME}' is gated. Accept its terms at .*/{NAME}, and log in"):
        find("key", NAME, "unet")


def test_a_revision_is_a_branch_or_a_commit(hub, models):
    commit = hub.push(models / "vit", "refs/pr/1")
    hub.push(models / "gpt2")
    for suffix, kind in {"": "gpt2", "@refs/pr/1": "vit", f"@{commit}": "vit"}.items():
        assert find("key", NAME + suffix, "").model_type == kind
    for name, message in {
        f"{NAME}@v9": "has no revision 'v9'. Set key=",
        f"{NAME}@": "a branch, a tag or a commit after the @",
        "tiny/other": "If it is private, log in",
    }.items():
        with pytest.raises(UserError, match=message):
            find("key", name, "")


def test_a_run_keeps_its_commit_after_the_branch_has_moved(hub, models, brief, tmp_path):
    commit, name = hub.push(models / "sd", "v1"), f"{NAME}@v1"
    settings = brief | {"model.pretrained": name, "lora.rank": 2, "run_dir": tmp_path / "run"}
    run = cineloom.train("t2i", settings | {"train.steps": 1})
    assert runs.latest(run).config["embedder"]["pretrained"] == name

    hub.push(models / "gpt2", "v1")
    shutil.rmtree(tmp_path / "cache")
    cineloom.train("t2i", settings | {"train.steps": 2})
    assert runs.latest(run).commits == {name: commit}
    assert main(["export", str(run), "--format=diffusers", f"--out={tmp_path / 'out'}"]) == 0
    file = "vae/diffusion_pytorch_model.safetensors"
    torch.testing.assert_close(load_file(tmp_path / "out" / file), load_file(models / "sd" / file))

    del hub.commits[commit]
    shutil.rmtree(tmp_path / "cache")
    with pytest.raises(UserError, match=f"has no revision '{commit}', at which the run started"):
        cineloom.load(run)


def test_ranks_that_found_different_commits_are_refused():
    check_commits([{NAME: "a"}, {NAME: "a"}])
    with pytest.raises(UserError, match=f"different commits of it, a and b. Choose one, as in {NAME}@a"):
        check_commits([{NAME: "a"}, {NAME: "b"}])
