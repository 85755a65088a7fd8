"""The registries under VGen's module name, for `from utils.registry_class import MODEL`."""

from cineloom import *  # noqa: F403
