"""The 3D UNet."""
