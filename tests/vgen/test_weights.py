import json
import logging

import pytest
import torch
from support import jobs, runs, vgen

import cineloom
from cineloom import PRETRAIN, UserError
from cineloom.engine.setup.assembly import assemble
from cineloom.tools.commands.export import export
from cineloom.utils.config import load_config


@pytest.fixture(scope="module")
def source():
    return vgen.unet()


def strategy(model, **arguments):
    spec = {"type": "pretrain_specific_strategies"} | {key: str(value) for key, value in arguments.items()}
    return PRETRAIN.build(spec, model=model)


def assert_loads(path, source):
    model = vgen.unet(seed=1)
    cineloom.load_weights(model, path)
    torch.testing.assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0)


def test_a_checkpoint_and_a_bare_state_dict_load(source, tmp_path):
    assert_loads(vgen.write_weights(tmp_path, source)[0], source)
    torch.save(vgen.vgen_state(source), tmp_path / "bare.pth")
    assert_loads(tmp_path / "bare.pth", source)


@pytest.mark.parametrize("ranks", [1, 2, 5])
def test_any_ema_file_stands_for_its_whole_set(source, tmp_path, ranks):
    torch.save({"stray": torch.ones(1)}, tmp_path / "ema_00002000_rank0007.pth")
    for file in vgen.write_ema_set(tmp_path, source, ranks):
        assert_loads(file, source)


@pytest.mark.parametrize("lost", [[0], [2], [3], [2, 3], [1, 2, 3]])
@pytest.mark.parametrize("load", [cineloom.load_weights, lambda m, f: strategy(m, resume_checkpoint=f)])
def test_an_incomplete_ema_set_is_an_error_that_names_the_missing_files(source, tmp_path, lost, load):
    files = vgen.write_ema_set(tmp_path, source, 4)
    for rank in lost:
        files[rank].unlink()
    with pytest.raises(UserError, match=f"It lacks {', '.join(files[rank].name for rank in lost)}$"):
        load(source, next(file for file in files if file.exists()))


def test_a_set_that_was_dealt_out_by_name_is_known_to_be_incomplete_too(source, tmp_path):
    items = sorted(vgen.vgen_state(source).items())
    for rank in range(3):
        torch.save({"state_dict": dict(items[rank::4])}, tmp_path / f"ema_00001000_rank{rank:04d}.pth")
    with pytest.raises(UserError, match=r"It lacks ema_00001000_rank0003\.pth$"):
        strategy(source, resume_checkpoint=tmp_path / "ema_00001000_rank0000.pth")


def test_a_whole_ema_set_of_a_smaller_model_is_not_taken_for_incomplete(source, tmp_path):
    smaller = vgen.unet(temporal_attention=False, use_fps_condition=False)
    start = strategy(source, resume_checkpoint=vgen.write_ema_set(tmp_path, smaller, 16)[3])
    assert start.weights.keys() == smaller.state_dict().keys() & source.state_dict().keys()


def test_ema_files_left_by_a_larger_job_are_refused(source, tmp_path):
    vgen.write_ema_set(tmp_path, source, 4)
    with pytest.raises(UserError, match="not one set"):
        cineloom.load_weights(source, vgen.write_ema_set(tmp_path, source, 2)[0])


def test_the_strategy_loads_what_matches_and_names_the_rest(source, tmp_path, caplog):
    state = vgen.vgen_state(source) | {"extra.weight": torch.ones(1), "out.2.bias": torch.ones(8)}
    del state["time_embed.0.bias"]
    torch.save(state, tmp_path / "other.pth")
    with caplog.at_level(logging.INFO):
        start = strategy(vgen.unet(seed=1), resume_checkpoint=tmp_path / "other.pth")
    assert source.state_dict().keys() - start.weights.keys() == {"time_embed.0.bias", "out.conv.bias"}
    for text in ("missing: time_embed.0.bias", "unexpected: extra.weight", "out.2.bias is [8]", "step 0"):
        assert text in caplog.text


@pytest.mark.parametrize(
    ("key", "content", "message"),
    [
        ("resume_checkpoint", None, "no tensor of .* fits UNet3D"),
        ("sd_keys_path", '["decoder.weight"]', "names no parameter of UNet3D"),
        ("sd_keys_path", "[1, 2]", "should hold a JSON list"),
        ("sd_keys_path", '[\n"a",\n]', "not valid JSON"),
    ],
)
def test_a_file_that_matches_nothing_is_an_error(source, tmp_path, key, content, message):
    path = tmp_path / "file.pth"
    path.write_text(content) if content else torch.save({"decoder.weight": torch.ones(1)}, path)
    with pytest.raises(UserError, match=message):
        strategy(source, **{key: path})


@pytest.fixture(scope="module")
def full_size():
    with torch.device("meta"):
        return assemble(load_config("t2v_1.4b"), torch.device("meta")).task.model


def test_the_full_size_recipe_assembles_offline_with_vgens_parameter_count(full_size):
    assert sum(parameter.numel() for parameter in full_size.parameters()) == 1_411_233_860


def test_the_full_size_model_has_vgens_names_shapes_and_order(full_size, outside_data):
    recorded = json.loads((outside_data / "vgen/unet_1.4b_shapes.json").read_text())
    assert [(n, list(t.shape)) for n, t in vgen.vgen_state(full_size).items()] == list(recorded.items())


def test_vgens_key_file_selects_parameters_of_the_full_size_model(full_size, outside_data):
    keys = outside_data / "vgen/spatial_keys.json"
    factors = strategy(full_size, sd_keys_path=keys, grad_scale=0.5).gradient_factors
    assert full_size.rename_to_vgen(factors) == dict.fromkeys(json.loads(keys.read_text()), 0.5)


def test_a_run_started_from_ema_files_exports_back_to_vgen(tmp_path, clips):
    source = vgen.unet(in_dim=3)
    settings = {"run_dir": tmp_path / "run", "data.path": clips, "model": vgen.UNET, "optimizer.lr": 0}
    init_from = vgen.write_ema_set(tmp_path, source, 3)[1]
    run = cineloom.train(runs.TINY, settings | {"init_from": init_from, "train.steps": 2})
    for weights, name in {"ema": "ema_00000002.pth", "raw": "non_ema_00000002.pth"}.items():
        export(run, tmp_path / weights, "vgen", weights, [])
        saved = torch.load(tmp_path / weights / name, weights_only=True)
        assert saved.keys() == {"state_dict", "step"} and saved["step"] == 2
        assert list(saved["state_dict"]) == list(vgen.vgen_state(source))
        torch.testing.assert_close(saved["state_dict"], vgen.vgen_state(source), rtol=0, atol=0)


def test_a_model_that_vgen_lacks_is_not_exported_to_it(tmp_path, clips):
    run = cineloom.train(runs.TINY, {"run_dir": tmp_path / "run", "data.path": clips, "train.steps": 1})
    result = jobs.run("export", run, "--format", "vgen", "--out", tmp_path / "out", expect=2)
    assert "VGen has no model like VideoDiT" in result.err and not (tmp_path / "out").exists()


@pytest.mark.parametrize("key", ["init_from", "pretrain"])
def test_its_weights_start_a_unet_with_pooled_text_which_gives_what_they_gave(tmp_path, clips, key):
    source = vgen.unet(in_dim=3).eval()
    settings = {"run_dir": tmp_path / "run", "data.path": clips, "train.steps": 1, "optimizer.lr": 0}
    file = vgen.write_ema_set(tmp_path, source, 3)[1]
    starts = {"init_from": file, "pretrain": {"type": "load_matching", "resume_checkpoint": file}}
    run = cineloom.train(runs.TINY, settings | {"model": vgen.UNET | {"pooled_text": True}, key: starts[key]})
    inputs = torch.randn(2, 3, 3, 4, 4), torch.tensor([5, 900]), torch.randn(2, 3, 16)
    with torch.no_grad():
        torch.testing.assert_close(cineloom.load(run).model(*inputs), source(*inputs))
    with pytest.raises(UserError, match=r"model\.pooled_text: VGen's UNet has only false"):
        export(run, tmp_path / "back", "vgen", None, [])
