"""The architectures of Wan 2.1 text-to-video, as arguments of diffusers' and transformers' classes."""

_TRANSFORMER = {
    "patch_size": [1, 2, 2],
    "attention_head_dim": 128,
    "in_channels": 16,
    "out_channels": 16,
    "text_dim": 4096,
    "freq_dim": 256,
}

#: Of `WanTransformer3DModel`: 1,418,996,800 and 14,288,491,584 parameters.
TRANSFORMERS = {
    "1.3B": _TRANSFORMER | {"num_layers": 30, "num_attention_heads": 12, "ffn_dim": 8960},
    "14B": _TRANSFORMER | {"num_layers": 40, "num_attention_heads": 40, "ffn_dim": 13824},
}

#: Of `AutoencoderKLWan`: 126,892,531 parameters.
VAE = {
    "base_dim": 96,
    "z_dim": 16,
    "dim_mult": [1, 2, 4, 4],
    "num_res_blocks": 2,
    "temperal_downsample": [False, True, True],
}

#: Of `UMT5Config`. Its `UMT5EncoderModel` has 5,680,910,336 parameters.
UMT5 = {
    "vocab_size": 256384,
    "d_model": 4096,
    "d_kv": 64,
    "d_ff": 10240,
    "num_layers": 24,
    "num_heads": 64,
    "feed_forward_proj": "gated-gelu",
}
