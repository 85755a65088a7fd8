"""Reading and writing videos and images. Nothing here imports torch, so decoder processes stay light."""
