"""LoRA adapters in the files that other tools read and write."""
