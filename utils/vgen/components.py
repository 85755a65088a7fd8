"""From VGen's sections to the specs of the model, the encoders, the diffusion, the previews and the data."""

from pathlib import Path
from typing import Any

from ..config.schema import Spec
from ..config.specs import SELECTORS, is_built_in
from ..errors import UserError
from ..registry import TASK
from . import keys as vgen
from .file import VGenFile, at, checked, is_only_ours


def model_spec(file: VGenFile) -> tuple[Spec, bool]:
    """The model's spec, and whether the engine recomputes its activations."""
    wanted = file.keys.UNet.get("use_checkpoint", file.keys.use_checkpoint)
    if not isinstance(wanted, bool):
        raise UserError(f"UNet.use_checkpoint: should be true or false, got {wanted!r}")
    if not file.is_stock("UNet"):  # a VGen model does its own recomputing
        spec = file.component("UNet", vgen.UNET | {"use_checkpoint": wanted})
        return spec, wanted and is_only_ours("UNet", spec["type"])
    is_lcm = file.keys.UNet.get("type") == vgen.LCM_UNET
    idle = [*vgen.IDLE_UNET_KEYS, *(vgen.IDLE_LCM_UNET_KEYS if is_lcm else ())]
    file.ignore(*(f"UNet.{key}" for key in idle))
    widths = SELECTORS["model"].offered  # these follow from the encoders
    defaults = {key: value for key, value in vgen.UNET.items() if key not in widths}
    if is_lcm:  # for text alone, it differs from the plain one only in its first convolution
        defaults, idle = defaults | {"concat_dim": vgen.LCM_CONCAT_DIM}, [*idle, "type"]
    return file.component("UNet", defaults, ["use_checkpoint", *idle]), wanted


def _for_plugin(defaults: Spec) -> Spec:
    """VGen's default weights only if they are there, or a plugin that has none would count as pretrained."""
    return {key: value for key, value in defaults.items() if key != "pretrained" or Path(value).exists()}


def embedder_spec(file: VGenFile) -> Spec:
    if not file.is_stock("embedder"):
        return file.component("embedder", _for_plugin(vgen.EMBEDDER))
    file.ignore("embedder.vit_resolution")  # the image tower has its own size
    return file.component("embedder", vgen.EMBEDDER, ["vit_resolution"])


def auto_encoder_spec(file: VGenFile) -> Spec | None:
    keys, section = file.keys, file.keys.auto_encoder
    if section is None or not file.is_stock("auto_encoder"):
        file.ignore("scale_factor", "chunk_size", "decoder_bs")
        defaults = _for_plugin(vgen.AUTO_ENCODER) | {"ddconfig": vgen.DdConfig().model_dump(), "embed_dim": 4}
        return None if section is None else file.component("auto_encoder", defaults)
    shape = checked(vgen.DdConfig, section.get("ddconfig", {}), "auto_encoder.ddconfig")
    if section.get("embed_dim", shape.z_channels) != shape.z_channels:
        raise UserError(f"auto_encoder.embed_dim: should equal ddconfig.z_channels, {shape.z_channels}")
    file.ignore(*(f"auto_encoder.ddconfig.{k}" for k in ("resolution", "dropout", "video_kernel_size")))
    arguments = {
        "latent_channels": shape.z_channels,
        "block_out_channels": [shape.ch * mult for mult in shape.ch_mult],
        "layers_per_block": shape.num_res_blocks,
        "scale_factor": keys.scale_factor,
        "chunk_size": keys.chunk_size,
        "decode_chunk_size": keys.decoder_bs,
    }
    return file.component("auto_encoder", vgen.AUTO_ENCODER | arguments, ["ddconfig", "embed_dim"])


def diffusion_spec(file: VGenFile) -> Spec:
    keys = file.keys
    if not file.is_stock("Diffusion"):
        file.ignore("use_div_loss", "opti_timesteps", "ddim_timesteps")
        return file.component("Diffusion", vgen.Ddim().model_dump(exclude={"type"}, exclude_none=True))
    ddim = checked(vgen.Ddim, keys.Diffusion, "Diffusion")
    unused = {"init_beta", "last_beta"} if ddim.schedule == "cosine" else {"cosine_s"}
    file.ignore(*(f"Diffusion.schedule_param.{key}" for key in sorted(unused)))
    if keys.use_div_loss and ddim.mean_type != "eps":
        file.ignore("use_div_loss")
    if keys.ddim_timesteps not in (None, ddim.ddim_timesteps):
        file.ignore("Diffusion.ddim_timesteps")
    return {
        "type": "GaussianDiffusion",
        **ddim.model_dump(exclude={"type", "schedule_param", "ddim_timesteps"}),
        **ddim.schedule_param.model_dump(exclude=unused),
        "opti_timesteps": keys.opti_timesteps,
        "use_div_loss": keys.use_div_loss and ddim.mean_type == "eps",
        "sample_steps": keys.ddim_timesteps or ddim.ddim_timesteps,
    }


def preview_spec(file: VGenFile) -> Spec:
    if not file.is_stock("visual_train"):
        file.ignore("noise_strength")
        return file.component("visual_train", {})
    visual = checked(vgen.Visual, file.keys.visual_train, "visual_train")
    if not visual.use_offset_noise:
        file.ignore("noise_strength")
    is_student = isinstance(file.keys, vgen.LcmKeys)
    return {
        "type": "SideBySide",
        # A student has its guidance built in.
        "guide_scale": file.keys.visual_train.get("guide_scale") if is_student else visual.guide_scale,
        "noise_offset": file.keys.noise_strength if visual.use_offset_noise else 0.0,
        "inputs": visual.partial_keys or None,
    }


def data_keys(file: VGenFile, frame_lens: Any) -> Spec:
    """The `dataset` and `path` for the slots that the run ends up with."""
    sections = [key for key in ("vid_dataset", "img_dataset") if at(file.given, key) is not None]
    lists = {k: _lists(file, k) for k in sections if file.is_stock(k)}
    if len(sections) == 2 and isinstance(frame_lens, list):
        unused = "img_dataset" if 1 not in frame_lens else "vid_dataset" if set(frame_lens) == {1} else ""
        file.ignore(unused)
        sections = [key for key in sections if key != unused]
    lists = {key: section for key, section in lists.items() if key in sections}

    # Only a plugin can have a use for the reference frames.
    task = at(file.ours, "task.type")
    reads_references = not file.is_stock("visual_train") or (
        isinstance(task, str) and task in TASK and not is_built_in(TASK.target({"type": task}))
    )
    view = file.keys.model_dump(include={"vit_resolution", "vit_mean", "vit_std"})
    dataset: Spec = {"type": "MediaDataset"}
    if reads_references:
        first = at(file.given, "vid_dataset.get_first_frame")
        dataset = {"type": "ReferenceDataset", "frame": "first" if first else "middle", **view}
    elif len(lists) == len(sections):
        file.ignore("vit_resolution", "vit_mean", "vit_std")
    for key, section in lists.items():
        file.ignore(f"{key}.max_words")  # VGen stores it and never reads it
        if not reads_references:
            file.ignore(f"{key}.get_first_frame")
        if not reads_references or section.vit_resolution != file.keys.vit_resolution:
            file.ignore(f"{key}.vit_resolution")
        if section.resolution != file.keys.resolution:
            file.ignore(f"{key}.resolution")

    if len(lists) < len(sections):
        parts = {k: dataset if k in lists else file.component(k, {"max_words": 1000}) for k in sections}
        dataset = {"type": "VGenDataset", "reference_frames": reads_references, **view}
        dataset |= {"video": parts.get("vid_dataset"), "image": parts.get("img_dataset")}
    pairs = (pair for s in lists.values() for pair in zip(s.data_list, s.data_dir_list, strict=True))
    return {"dataset": dataset, "path": [{"path": path, "root": root} for path, root in pairs] or None}


def _lists(file: VGenFile, key: str) -> vgen.Lists:
    section = checked(vgen.Lists, file.given[key], key)
    if len(section.data_list) != len(section.data_dir_list):
        raise UserError(
            f"{key}.data_dir_list: should have a folder for each of the {len(section.data_list)} "
            f"entries of data_list, but has {len(section.data_dir_list)}"
        )
    return section
