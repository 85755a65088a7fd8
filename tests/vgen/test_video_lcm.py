"""Configs of VGen's VideoLCM, and of the task types that are refused."""

import json
import re

import pytest
import torch
import yaml
from support import jobs, runs, vgen

import cineloom
from cineloom import UserError
from cineloom.utils.config import load_config

# The keys of VGen's videolcm_t2v_train.yaml, with its values but for texts and paths.
CONFIG = """\
{
  TASK_TYPE: train_videolcm_t2v_entrance, ENABLE: true, seed: 8888, num_workers: 6,
  lr: 0.00003, num_steps: 1000000, use_fp16: true, use_ema: false, chunk_size: 2, decoder_bs: 2,
  log_dir: workspace/experiments, log_interval: 1, viz_interval: 5, save_ckp_interval: 50,
  num_timesteps: 1000, zero_terminal_snr: true, num_inference_steps: 4,
  guide_scale: 9.0, p_zero: 0.1, noise_strength: 0.1, video_compositions: [text],
  max_frames: 16, target_fps: 16, scale: 8, batch_size: 1, use_zero_infer: true, round: 1,
  test_list_path: texts.txt, test_model: lcm.pth, vldm_cfg: t2v_train.yaml, positive_prompt: sharp,
  frame_lens: [16, 16, 16, 16], sample_fps: [4, 4, 4, 4], resolution: [448, 256], vit_resolution: [224, 224],
  batch_sizes: {"1": 32, "4": 8, "8": 4, "16": 16, "32": 2},
  vid_dataset: {
    type: VideoDataset, data_list: [data/vid_list.txt], data_dir_list: [data/videos/], get_first_frame: true,
    vit_resolution: [224, 224], resolution: [448, 256], max_words: 1000,
  },
  img_dataset: {
    type: ImageDataset, data_list: [data/img_list.txt], data_dir_list: [data/images],
    vit_resolution: [224, 224], resolution: [448, 256], max_words: 1000,
  },
  embedder: {type: FrozenOpenCLIPTextVisualEmbedder, layer: penultimate, pretrained: models/clip.bin},
  auto_encoder: {
    type: AutoencoderKL, embed_dim: 4, pretrained: models/sd.ckpt,
    ddconfig: {
      double_z: true, z_channels: 4, resolution: 256, in_channels: 3, out_ch: 3, ch: 128, dropout: 0.0,
      ch_mult: [1, 2, 4, 4], num_res_blocks: 2, attn_resolutions: [], video_kernel_size: [3, 1, 1],
    },
  },
  UNet: {
    type: UNetSD_VideoLCM, config: None, in_dim: 4, out_dim: 4, dim: 320, y_dim: 1024, context_dim: 1024,
    dim_mult: [1, 2, 4, 4], num_heads: 8, head_dim: 64, num_res_blocks: 2, dropout: 0.1, num_tokens: 4,
    temporal_attention: true, temporal_attn_times: 1, use_checkpoint: true, use_fps_condition: false,
    use_sim_mask: false,
  },
  Diffusion: {
    type: DiffusionDDIM, schedule: linear_sd, mean_type: v, loss_type: mse, var_type: fixed_small,
    schedule_param: {num_timesteps: 1000, init_beta: 0.00085, last_beta: 0.012, zero_terminal_snr: true},
    rescale_timesteps: false, noise_strength: 0.1,
  },
  Pretrain: {
    type: pretrain_specific_strategies, fix_weight: false, grad_scale: 0.5,
    resume_checkpoint: models/non_ema_00267000.pth, sd_keys_path: models/spatial_keys.json,
  },
}
"""


def translated(*overrides):
    """The config, and the keys that are said to have no effect."""
    notices = []
    cfg = load_config(yaml.safe_load(CONFIG), overrides, notices.append)
    return cfg, set(notices[0].partition(": ")[2].split(", "))


def test_it_becomes_the_task_lcm_with_the_values_of_vgens_entrance():
    cfg, _ = translated()
    task, diffusion = cfg.task, cfg.diffusion
    assert (task.type, task.solver_steps, task.huber_c, task.guide_scale) == ("lcm", 50, 0.001, 1)
    assert task.teacher_guidance == 10  # cond + 9 * (cond - uncond)
    assert task.negative_prompt.startswith("Distorted")
    assert (diffusion.schedule, diffusion.init_beta, diffusion.last_beta) == ("linear_sd", 0.00085, 0.012)
    assert (diffusion.mean_type, diffusion.zero_terminal_snr, diffusion.noise_strength) == ("v", True, 0)
    assert (diffusion.sampler, diffusion.sample_steps, cfg.preview.guide_scale) == ("consistency", 4, None)
    assert (cfg.model.concat_dim, cfg.ema.decay, cfg.optimizer.lr) == (8, None, 3e-5)
    assert [metric.type for metric in cfg.eval.metrics] == ["diversity", "motion"]


def test_the_notice_names_just_the_keys_that_do_nothing():
    assert translated()[1] == {
        *("ENABLE", "use_zero_infer", "test_model", "test_list_path", "vldm_cfg", "positive_prompt", "round"),
        *("scale", "target_fps", "max_frames", "batch_size", "guide_scale", "p_zero", "noise_strength"),
        *("vit_resolution", "img_dataset", "Diffusion.loss_type", "Diffusion.var_type"),
        "Diffusion.noise_strength",
        *(f"vid_dataset.{key}" for key in ("max_words", "get_first_frame", "vit_resolution")),
        *(f"UNet.{key}" for key in ("config", "num_tokens", "temporal_attn_times", "use_sim_mask")),
        *(f"auto_encoder.ddconfig.{key}" for key in ("resolution", "dropout", "video_kernel_size")),
    }


def test_the_top_level_decides_the_process_as_it_does_in_vgen():
    process = ["zero_terminal_snr=false", "prediction_type_a=epsilon", "num_timesteps=500"]
    steps = ["set_fixed_guidance=5", "ddim_timesteps=20", "num_inference_steps=2"]
    cfg, idle = translated(
        *process, *steps, "guide_scale=3", "p_zero=0.5", "video_compositions=[text, image]"
    )
    diffusion, task = cfg.diffusion, cfg.task
    assert (diffusion.zero_terminal_snr, diffusion.mean_type, diffusion.num_timesteps) == (False, "eps", 500)
    assert (task.teacher_guidance, task.solver_steps, diffusion.sample_steps) == (6, 20, 2)
    assert task.guide_scale == 1 and not task.get("p_zero")
    assert idle - translated()[1] == {
        *("Diffusion.schedule_param.zero_terminal_snr", "Diffusion.schedule_param.num_timesteps"),
        *("Diffusion.mean_type", "video_compositions"),
    }


def test_the_wide_first_convolution_meets_zeros_and_is_cut_for_diffusers():
    settings = vgen.UNET | {"use_fps_condition": False, "num_heads": 8, "in_dim": 4}
    wide, plain = vgen.unet(**settings, concat_dim=8).eval(), cineloom.MODEL.build(settings).eval()
    state, stem = wide.state_dict(), "input_blocks.0.0.weight"
    assert vgen.vgen_state(wide)[stem].shape == (32, 12, 3, 3)
    plain.load_state_dict(state | {stem: state[stem][:, :4]})
    inputs = torch.randn(1, 4, 2, 4, 4), torch.tensor([7]), torch.randn(1, 3, 16)
    torch.testing.assert_close(wide(*inputs), plain(*inputs))
    torch.testing.assert_close(*(model.to_diffusers()["unet"].state_dict() for model in (wide, plain)))


def test_it_distils_from_vgens_weights_and_exports_the_student_for_vgen(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    vgen.write_data(tmp_path)
    vgen.write_weights(tmp_path / "models", source := vgen.unet(in_dim=3, concat_dim=8))
    (tmp_path / "lcm.yaml").write_text(CONFIG)
    small = vgen.UNET | {"type": "UNetSD_VideoLCM", "in_dim": 3, "out_dim": 3}
    overrides = [f"UNet={json.dumps(small)}", "embedder={type: HashEmbedder, dim: 16}", "auto_encoder=null"]
    overrides += ["frame_lens=[2]", "batch_sizes={2: 1}", "resolution=[8, 8]", "use_fp16=false"]
    overrides += [
        "num_steps=1",
        "num_workers=0",
        "viz_interval=0",
        "ddim_timesteps=2",
        "eval.metric_samples=1",
    ]
    result = jobs.run("train", "--cfg", "lcm.yaml", *overrides, "lr=0.01", "log.report=false")
    run, before = tmp_path / "workspace/experiments/lcm", vgen.vgen_state(source)
    assert f"Loaded {len(before)} of the model's {len(before)} tensors" in result.err
    assert runs.metrics(run)[-1]["val_diversity_teacher"] > 0

    jobs.run("export", run, "--format", "vgen", "--out", "back")
    after = torch.load(tmp_path / "back/non_ema_00000001.pth")["state_dict"]
    assert list(after) == list(before)
    assert 0 < max((after[name] - tensor).abs().max() for name, tensor in before.items()) < 0.011


@pytest.mark.parametrize(
    ("task_type", "advice"),
    [
        ("t2v_instructvideo_entrance", "--cfg preference init_from=RUN task.reward="),
        ("train_dreamvideo_entrance", "--cfg finetune"),
        ("train_i2v_vs_img_text_entrance", "first_frame"),
        ("train_t2v_higen_entrance", "--cfg t2v_1.4b"),
        ("inference_text2video_entrance", "cineloom sample RUN"),
        ("inference_instructvideo_entrance", "cineloom sample RUN"),
        ("inference_i2vgen_entrance", "--first-frame"),
        ("inference_tft2v_sr600_entrance", "no model that upscales"),
        ("inference_videolcm_vcomposer_entrance", "--cfg compose"),
        ("my_entrance", "docs/tasks.md"),
        (["a list"], "can be translated, got ['a list']"),
    ],
)
def test_another_task_type_is_refused_with_what_to_use_instead(task_type, advice):
    with pytest.raises(UserError, match=f"TASK_TYPE: .*{re.escape(advice)}"):
        load_config({"TASK_TYPE": task_type, "UNet": {"type": "UNetSD_LoRA"}, "its_own_key": 1})
