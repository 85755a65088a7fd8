"""Finding published models, and what is said when that fails."""

import hashlib
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import jobs, runs

import cineloom
from cineloom import UserError

WEIGHTS = {"unet": "diffusion_pytorch_model.safetensors", "text_encoder": "model.safetensors"}


def build(part, folder):
    registry, kind = (cineloom.MODEL, "UNet2D") if part == "unet" else (cineloom.EMBEDDER, "CLIPEmbedder")
    return registry.build({"type": kind, "pretrained": str(folder)})


@pytest.fixture
def folder(stable_diffusion, tmp_path):
    return shutil.copytree(stable_diffusion, tmp_path / "folder")


@pytest.fixture
def hub(stable_diffusion, tmp_path):
    """The environment for a hub on this machine, whose one model is `tiny/pipeline`."""
    commit = "0" * 40

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            repository, _, rest = self.path.partition("/resolve/")
            file = stable_diffusion / rest.partition("/")[2]
            exists = repository == "/tiny/pipeline" and file.is_file()
            self.body = file.read_bytes() if exists else b""
            self.send_response(200 if exists else 404)
            if not exists:
                self.send_header(
                    "X-Error-Code", "EntryNotFound" if "tiny/pipe" in self.path else "RepoNotFound"
                )
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", hashlib.sha256(self.body).hexdigest())
            self.send_header("Content-Length", len(self.body))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(self.body)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        yield {
            "HF_ENDPOINT": address,
            "HF_HOME": tmp_path / "hub",
            "HF_HUB_OFFLINE": 0,
            "no_proxy": "127.0.0.1",
        }
        server.shutdown()


def train_from(name, run_dir, images, **options):
    sources = [f"{key}.pretrained={name}" for key in ("model", "auto_encoder", "embedder")]
    small = ["data.resolution=[16,16]", "data.num_workers=0", "train.epochs=1", "device=cpu"]
    return jobs.run(
        "train", "--cfg=t2i", f"run_dir={run_dir}", f"data.path={images}", *sources, *small, **options
    )


def test_a_pipeline_trains_by_its_hub_name_though_the_rehearsal_assumed_another_size(hub, images, tmp_path):
    train_from("tiny/pipeline", tmp_path / "run", images, env=hub)
    assert runs.latest(tmp_path / "run").info["network_config"]["block_out_channels"] == [8, 16]


def test_a_model_that_cannot_be_downloaded_gives_one_line(hub, images, tmp_path):
    lines = train_from("tiny/absent", tmp_path / "run", images, env=hub, expect=2).err.splitlines()
    assert lines[-1].startswith("error: auto_encoder.pretrained: 'tiny/absent' is no folder here")
    assert lines[-1].endswith(
        "`hf download tiny/absent --local-dir FOLDER`, and set auto_encoder.pretrained=FOLDER"
    )


@pytest.mark.parametrize("part", WEIGHTS)
def test_a_folder_with_only_half_precision_weights_loads_as_float32(folder, part):
    path = folder / part / WEIGHTS[part]
    halves = {name: tensor.half() for name, tensor in load_file(path).items()}
    expected = {name: t.half().float() for name, t in build(part, folder).state_dict().items()}
    save_file(halves, path.with_suffix(".fp16.safetensors"), metadata={"format": "pt"})
    path.unlink()
    torch.testing.assert_close(build(part, folder).state_dict(), expected, atol=0, rtol=0)


@pytest.mark.parametrize("fault", ["missing", "misshapen"])
@pytest.mark.parametrize("part", WEIGHTS)
def test_a_tensor_that_does_not_fit_is_named(folder, part, fault):
    path = folder / part / WEIGHTS[part]
    state = {name: tensor.clone() for name, tensor in load_file(path).items()}
    name, _ = state.popitem()
    save_file(state if fault == "missing" else state | {name: torch.ones(1)}, path, metadata={"format": "pt"})
    with pytest.raises(UserError, match=f"1 tensors are missing or misshapen: {name}"):
        build(part, folder)


@pytest.mark.parametrize("part", WEIGHTS)
def test_damaged_files_are_a_users_error(folder, part):
    (folder / part / WEIGHTS[part]).write_bytes(b"version https://git-lfs")
    with pytest.raises(UserError, match=f"folder/{part}: cannot be read"):
        build(part, folder)
    (folder / part / "config.json").write_text("{")
    with pytest.raises(UserError, match=r"cannot read .*config\.json"):
        build(part, folder)


def test_a_path_that_is_no_model_folder_says_what_it_is(folder):
    for place, message in {
        "vae": "should hold diffusers' UNet2DConditionModel, not AutoencoderKL",
        "scheduler": "has neither config.json nor unet/config.json",
        "model_index.json": "is a file",
        "absent": "no such folder",
    }.items():
        with pytest.raises(UserError, match=message):
            build("unet", folder / place)
