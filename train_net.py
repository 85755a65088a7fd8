"""Train a recipe: ``python train_net.py --cfg configs/t2v.yaml [overrides]``."""

import sys

from cineloom.tools.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
