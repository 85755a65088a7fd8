"""HunyuanVideo, and in `v15` its successor."""
