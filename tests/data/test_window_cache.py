"""The cache of autoencoders that mix frames, of texts without padding, and of values that are not finite."""

import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from support import first_release, jobs, runs
from support.data import PLUGINS, Events, of_kind, opened
from support.wan import scaled_down, write_wan

from cineloom.engine.distributed.world import World
from cineloom.modules.cache.encodings import Encodings
from cineloom.modules.cache.layouts import ByFrame, Place
from cineloom.modules.cache.store import FileStore
from cineloom.modules.families.wan.autoencoder import AutoencoderKLWan
from cineloom.modules.pixels import to_pixels
from cineloom.modules.pretrained.deferred import PublishedEncoder
from cineloom.tools.cli import main
from cineloom.utils.interfaces.components import TextEmbedding
from cineloom.utils.interfaces.data import Bucket

BROKEN = """
import torch
from cineloom import EMBEDDER

@EMBEDDER.register_class()
class Broken(torch.nn.Module):
    dim = 8

    def forward(self, texts):
        return torch.full((len(texts), 2, 8), torch.inf)
"""


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    return write_wan(tmp_path_factory.mktemp("wan"))


@pytest.fixture(scope="module")
def long_clips(tmp_path_factory):
    """With windows of 1, 5 and 9 frames a second apart, each has the starts 0, 8 and 16."""
    return runs.write_clips(tmp_path_factory.mktemp("long"), 2, frames=18)


@pytest.fixture
def command(wan, long_clips, tmp_path, capsys):
    """Runs the Wan recipe in this process, always with one cache. Gives what it printed."""

    def run(name, run_dir, *overrides):
        settings = scaled_down(tmp_path / run_dir, long_clips, wan) | {"data.cache": tmp_path / "cache"}
        settings |= {"data.frame_lens": [5, 1, 9], "data.sample_fps": [8] * 3, "train.steps": 6}
        words = [f"{key}={value}" for key, value in settings.items()]
        assert (
            main(
                [
                    name,
                    "--cfg",
                    "wan_lora",
                    *words,
                    "log={report: false, every: 1}",
                    "lora.rank=2",
                    *overrides,
                ]
            )
            == 0
        )
        return capsys.readouterr().out.strip()

    return run


@pytest.fixture
def encoded(monkeypatch):
    """The length of each clip that Wan's autoencoder is given."""
    lengths, encode = [], AutoencoderKLWan.encode

    def counted(self, pixels):
        lengths.extend([pixels.shape[2]] * len(pixels))
        return encode(self, pixels)

    monkeypatch.setattr(AutoencoderKLWan, "encode", counted)
    return lengths


@pytest.mark.parametrize("tile_size", [None, 32])
@torch.no_grad()
def test_a_clips_first_frames_give_its_first_latents_to_the_bit(wan, tile_size):
    auto_encoder = AutoencoderKLWan(str(wan))
    auto_encoder.tile_size = tile_size
    frames = torch.randint(256, (1, 13, 16, 48, 3), dtype=torch.uint8)
    whole = auto_encoder.encode(to_pixels(frames))
    for latents in (1, 2, 3):
        short = auto_encoder.encode(to_pixels(frames[:, : 4 * latents - 3].clone()))
        assert torch.equal(short, whole[:, :, :latents])


def test_one_encoding_serves_each_start_and_a_full_cache_loads_no_encoder(
    command, encoded, tmp_path, monkeypatch
):
    command("train", "off", "data.cache=false")
    command("train", "cold")  # short windows fill the first records, and longer ones the rest
    shutil.rmtree(tmp_path / "cache")
    encoded.clear()
    assert command("cache", "fill") == "encoded 2, reused 0"
    assert sorted(encoded) == [1, 1, 9, 9, 9, 9]

    monkeypatch.setattr(PublishedEncoder, "load_deferred", lambda self: pytest.fail("it loads an encoder"))
    assert command("cache", "shorter", "data.frame_lens=[5]", "data.sample_fps=[8]") == "encoded 0, reused 2"
    command("train", "warm", "train.steps=3")
    command("train", "warm")
    runs.assert_same_state(tmp_path / "warm", tmp_path / "cold")
    assert runs.losses(tmp_path / "warm") == pytest.approx(runs.losses(tmp_path / "off"), abs=1e-5)


@pytest.mark.parametrize(("stride", "starts"), [(1, set(range(14))), (5, {0, 5, 10}), ("auto", {0, 8})])
def test_windows_start_at_multiples_of_the_stride(tmp_path, long_clips, stride, starts):
    bucket, rng = Bucket(5, 8.0, 16, 16), np.random.default_rng(0)
    with opened(tmp_path, long_clips, f"data.dataset.window_stride={stride}") as (splits, _):
        dataset = splits["train"]
        assert {dataset.draw(0, bucket, rng, dataset.info)[0].first for _ in range(200)} == starts


@first_release.trains_on_stored_clips
def test_a_released_run_keeps_its_windows_under_a_recipe_that_gained_a_stride(tmp_path):
    work = first_release.unpack(tmp_path)
    run = shutil.copytree(work / "stopped/ddp", work / "runs/ddp", symlinks=True)
    arguments = ["train", "--cfg", "ddp.yaml", "data.dataset.window_stride=auto"]
    assert "window_stride" not in jobs.run(*arguments, cwd=work).err
    first_release.assert_same_curves(run, first_release.RECORDED["stopped"]["ddp"]["curves"])
    assert "window_stride: 1," in jobs.run(*arguments, "--dry-run", cwd=work).out  # and at the next resume


def test_without_the_promise_each_window_is_cached_and_a_plugin_task_keeps_its_frames(tmp_path, long_clips):
    events = Events(tmp_path / "events")
    options = [PLUGINS, "auto_encoder={type: TinyEncoder, per_frame: false}", "task.type=Watched"]
    options += ["data.dataset.window_stride=8", f"data.cache={tmp_path / 'cache'}"]
    runs.train(tmp_path / "cold", long_clips, *options)
    jobs.run("cache", *runs.train_arguments(tmp_path / "fill", long_clips, *options))
    assert sum(path.is_file() for path in (tmp_path / "cache").glob("v1/??/*")) == 2 * (3 + 2) + 2 + 3
    runs.train(tmp_path / "warm", long_clips, *options, env=events.env)
    did = events.take()
    assert not of_kind("encode", did) and len(of_kind("sample", did)) == 3 * (3 + 2)
    runs.assert_same_state(tmp_path / "warm", tmp_path / "cold")


@pytest.fixture
def cache(tmp_path):
    store = FileStore(tmp_path, 10**9, {"embedder": "one"}, World(torch.device("cpu")))
    return Encodings(store, "embedder", ByFrame())


@pytest.mark.parametrize(
    ("padding", "is_dropped"),
    [(torch.zeros(500, 64), True), (torch.randn(64).expand(500, 64), True), (torch.randn(500, 64), False)],
)
def test_a_text_is_stored_without_its_padding_and_comes_back_exactly(cache, padding, is_dropped):
    tokens = torch.cat([torch.randn(11, 64), -torch.zeros(1, 64), padding])[None]
    text = TextEmbedding(tokens, torch.arange(512)[None] < 9, pooled=tokens[:, 0], second=tokens.bfloat16())
    cache.write_text("a cat", text)
    assert (cache.store.size() < tokens.nbytes / 5) == is_dropped
    found = cache.read_text("a cat")._asdict()
    assert found.keys() == text._asdict().keys()
    for name, tensor in text._asdict().items():
        assert torch.equal(found[name].view(torch.uint8), tensor.view(torch.uint8))


def test_what_an_older_cache_holds_that_is_not_finite_is_replaced(cache, monkeypatch):
    clip, place = torch.randn(2, 3, 4, 4), Place("clip", 0, 3)
    broken = clip.clone()
    broken[0, 1, 2, 2] = torch.nan
    with monkeypatch.context() as released:
        released.setattr(Encodings, "_may_keep", lambda *_: True)
        cache.write_clip(place, broken)
    cache.store.write(cache._text_keys("a")[1], [safetensors.torch.save({"tokens": broken[:1, 1]})])
    assert cache.read_clip(place) is None and cache.read_text("a") is None and not cache.has_text("a")

    cache.write_clip(place, clip)
    cache.write_text("a", TextEmbedding(clip[:1, 1]))
    assert torch.equal(cache.read_clip(place), clip) and torch.equal(cache.read_text("a").tokens, clip[:1, 1])
    cache.write_clip(Place("other", 0, 3), broken)
    assert not cache.store.has("other")


def test_filling_the_cache_from_a_broken_encoder_fails_and_keeps_none_of_it(tmp_path, long_clips):
    (tmp_path / "broken.py").write_text(BROKEN)
    options = [f"imports=[{tmp_path / 'broken.py'}]", "embedder={type: Broken}", "data.cache=auto"]
    result = jobs.run("cache", *runs.train_arguments(tmp_path / "run", long_clips, *options), expect=2)
    assert "error: embedder: " in result.err and "not finite" in result.err
    assert not list((tmp_path / "run/cache").glob("v1/??/*"))
