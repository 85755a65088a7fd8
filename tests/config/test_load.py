import runpy
from pathlib import Path

import pytest
from easydict import EasyDict
from hypothesis import given, settings
from hypothesis import strategies as st
from support import families, jobs

from cineloom import UserError
from cineloom.utils.config import dump_config, load_config
from cineloom.utils.config.merge import RECIPES


def leaves(section, prefix=""):
    for key, value in section.items():
        yield prefix + key
        if isinstance(value, dict):
            yield from leaves(value, f"{prefix}{key}.")


KEYS = sorted(leaves(load_config("t2v") | {"recipes": None}))  # what is below that is a record


def test_a_config_is_an_easydict_with_every_default_filled_in():
    cfg = load_config("t2v")
    assert isinstance(cfg, EasyDict)
    assert (cfg.optimizer.eps, cfg.parallel.strategy, cfg.model.dropout) == (1e-8, "ddp", 0)
    assert cfg.run_dir == str(Path("runs/t2v").absolute())


@pytest.mark.parametrize("recipe", sorted(RECIPES.glob("*.yaml")), ids=lambda path: path.stem)
def test_a_resolved_recipe_resolves_to_itself(tmp_path, recipe):
    is_auto = recipe.stem in ("finetune", "distill", "preference")
    needs = {"model.pretrained": families.write("ltx", tmp_path)} if is_auto else {}
    cfg = load_config(recipe, needs)
    (tmp_path / "config.yaml").write_text(dump_config(cfg))
    assert load_config(tmp_path / "config.yaml") == cfg


def test_a_base_resolves_from_its_heirs_folder_and_merges_deeply(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "t2v.yaml").write_text("base: t2v.yaml\nmodel: {depth: 7}\ndata: {batch_sizes: {8: 5}}\n")
    (tmp_path / "sub/b.yaml").write_text("base: ../t2v.yaml\nmodel: {num_heads: 2}\n")
    cfg, default = load_config(tmp_path / "sub/b.yaml"), load_config("t2v")
    assert cfg.model == default.model | {"depth": 7, "num_heads": 2}
    assert cfg.data.batch_sizes == {"1": default.data.batch_sizes["1"], "8": 5}


def test_bases_in_a_circle_are_refused(tmp_path):
    (tmp_path / "a.yaml").write_text("base: b.yaml")
    (tmp_path / "b.yaml").write_text("base: a.yaml")
    with pytest.raises(UserError, match=r"a\.yaml -> b\.yaml -> a\.yaml goes in a circle"):
        load_config(tmp_path / "a.yaml")


def test_every_form_of_override_gives_the_same_config():
    expected = load_config("t2v", ["optimizer.lr=1e-5", "data.batch_sizes.8=3", "preview.prompts=[a=b]"])
    assert (expected.optimizer.lr, expected.data.batch_sizes["8"], expected.preview.prompts) == (
        1e-5,
        3,
        ["a=b"],
    )
    words = ["optimizer.lr", "1e-5", "data.batch_sizes", "{8: 3}", "preview.prompts", "a=b"]
    assert load_config("t2v", words) == expected
    mapping = {"optimizer.lr": 1e-5, "data": {"batch_sizes": {8: 3}}, "preview.prompts": ("a=b",)}
    assert load_config("t2v", mapping) == expected


@pytest.mark.parametrize(
    "words", [["model.type=UNet3D", "model.dim=32"], ["model.dim=32", "model.type=UNet3D"]]
)
def test_a_new_type_drops_the_old_types_arguments(words):
    model = load_config("t2v", words).model
    assert (model.dim, model.num_heads) == (32, 8)
    assert "patch_size" not in model


def test_epochs_take_the_place_of_inherited_steps():
    train = load_config("t2v", ["train.epochs=2"]).train
    assert (train.steps, train.epochs) == (None, 2)


@pytest.mark.parametrize(
    ("path", "name"), [("/data/dogs", "t2v-dogs"), ("mixed/list.txt", "t2v-mixed-list"), ("s/*.tar", "t2v-s")]
)
def test_other_data_by_override_gets_a_run_folder_of_its_own(path, name):
    assert load_config("t2v", [f"data.path={path}"]).run_dir == str(Path("runs", name).absolute())


@pytest.mark.parametrize("hooks", ["wandb", "[wandb]", "{type: wandb}"])
def test_a_hook_may_be_given_by_its_type_alone(hooks):
    assert load_config("t2v", [f"hooks={hooks}"]).hooks == load_config("t2v", ["hooks=[{type: wandb}]"]).hooks


def test_the_usual_ways_to_switch_something_off_all_work():
    words = ["data.cache=none", "preview=null", "ema=null", "hooks=null", "train.clip_norm=0"]
    cfg = load_config("t2v", words)
    assert not any([cfg.data.cache, cfg.preview.every, cfg.ema.decay, cfg.hooks, cfg.train.clip_norm])
    assert [load_config("t2v", [f"data.cache={v}"]).data.cache for v in ("true", "null")] == ["auto", False]


def test_yamls_no_means_off():
    keys = ["train.precision", "train.activation_checkpointing", "data.cache", "preview.every", "resume"]
    cfg = load_config("t2v", [f"{key}=no" for key in [*keys, "data.dataset.flip"]])
    assert (cfg.train.precision, cfg.train.activation_checkpointing, cfg.resume) == ("fp32", "none", "none")
    assert (cfg.data.cache, cfg.preview.every, cfg.data.dataset.flip) == (False, 0, False)


def test_data_paths_resolve_from_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "recipes").mkdir()
    (tmp_path / "recipes/a.yaml").write_text("base: t2v\ndata: {path: [one, {path: two, weight: 2}]}")
    monkeypatch.chdir(tmp_path)
    one, two = load_config("recipes/a.yaml").data.path
    assert (one, two.path, two.weight) == (str(tmp_path / "one"), str(tmp_path / "two"), 2)


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("trian.steps=3", r"^trian: unknown key\. Did you mean 'train'\?"),
        ("train.step=3", r"^train\.step: unknown key\. Did you mean 'steps'\?"),
        ("data.path={path: a, wieght: 1}", r"^data\.path\.wieght: unknown key\. Did you mean 'weight'\?"),
        ("data.path=[a, {path: b, weight: 0}]", r"^data\.path\[1\]\.weight: should be greater than 0"),
        ("model.type=VideoDit", r"^model\.type: .* Did you mean 'VideoDiT'\?"),
        ("model.dept=3", r"^model\.dept: .* Did you mean 'depth'\?"),
        ("auto_encoder.fit_step=3", r"^auto_encoder\.fit_step: .* Did you mean 'fit_steps'\?"),
        ("preview.evry=3", r"^preview\.evry: .* Did you mean 'every'\?"),
        ("schedule.type=cosin", r"^schedule\.type: .* Did you mean 'cosine'\?"),
        ("hooks=[{type: Nope}]", r"^hooks\[0\]\.type: unknown HOOK type 'Nope'"),
        ("hooks=[Nope]", r"^hooks\[0\]\.type: unknown HOOK type 'Nope'"),
        ("train.steps=-1", r"^train\.steps: should be greater than 0, got -1"),
        ("train.steps=yes", r"^train\.steps: should be a number"),
        ("train.steps=null", r"either train\.steps or train\.epochs"),
        ("train.precision=fp8", r"^train\.precision: should be 'fp32', 'fp16' or 'bf16', got 'fp8'"),
        ("optimizer.lr=fast", r"^optimizer\.lr: should be a valid number"),
        ("optimizer.lr=.nan", r"^optimizer\.lr: should be a finite number"),
        ("ema.decay=1.5", r"^ema\.decay: should be less than"),
        ("ema=0.9", r"^ema: should be a section"),
        ("checkpoint.every=epochs", r"^checkpoint\.every: .*'epoch', or should be a list, got 'epochs'"),
        ("checkpoint.best=val_loss", r"checkpoint\.best needs evaluations"),
        ("data.resolution=32", r"^data\.resolution: should be a list"),
        ("data.resolution=[32]", r"^data\.resolution: should have more entries, got \[32\]"),
        ("data.frame_lens=[1, 8, 8]", r"data\.frame_lens has 3 entries and data\.sample_fps has 2"),
        ("data.slot_repeats={all: 2}", r"data\.slot_repeats: the key 'all' should be a frame count"),
        ("auto_encoder.fit_optimizer.lr=1", r"^auto_encoder\.fit_optimizer\.lr: give it as .*fit_lr"),
        ("auto_encoder.fit_optimizer.momentun=0", r"^auto_encoder\.fit_optimizer\.momentun: .*'momentum'"),
        ("data.frame_lens=[1, 16]", r"data\.batch_sizes has no entry for the 16"),
        ("data.path=''", r"^data\.path: should be a path that is not empty, got ''"),
        ("data.path=", r"^data\.path: the override has an empty value"),
        ("train.steps", r"^train\.steps: the override has an empty value"),
        ("train..steps=3", "is not a config key"),
        ("seed=[1", "^override seed: "),
        ("imports=[nowhere.py]", r"^imports: no such plugin file: .*nowhere\.py"),
        ("imports=[no.where]", r"^imports: no module named 'no\.where'"),
    ],
)
def test_a_mistake_names_its_key_and_its_cause(word, message):
    with pytest.raises(UserError, match=message):
        load_config("t2v", [word])


@settings(max_examples=400)
@given(
    st.sampled_from([key for key in KEYS if key != "imports"]),
    st.sampled_from(
        ["null", "no", "0", "-1", "2.5", ".inf", "x", "''", "[]", "[0]", "[[1]]", "{}", "{a: 1}", "[{}]"]
    ),
)
def test_any_value_for_any_key_is_taken_or_refused_by_name(key, value):
    try:
        cfg = load_config("t2v", [f"{key}={value}"])
    except UserError as error:
        assert key.partition(".")[0] in str(error)
    else:
        assert load_config(cfg) == cfg


def test_the_key_reference_is_current():
    reference = runpy.run_path(str(jobs.ROOT / "docs/make_reference.py"))["reference"]()
    assert (jobs.ROOT / "docs/reference.md").read_text() == reference, "run python docs/make_reference.py"
