"""The rows of `make bench`. Each runs Cineloom and a peer side by side."""
