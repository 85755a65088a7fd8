"""Binds a network to what it is told of its clips."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ....utils.arguments import named_parameters, takes_any_name
from ....utils.errors import UserError, suggest
from ....utils.interfaces.components import Denoise, Opening, TextEmbedding
from ....utils.interfaces.conditions import Given

OPTIONAL = ("conditions", "opening", "guidance", "expert")  # these are left out where they are None


class Context(NamedTuple):
    """All that a denoiser may be told, beside the noisy latents and the timesteps, and where it is judged."""

    text: TextEmbedding
    fps: Tensor  # [batch]
    conditions: Mapping[str, Given] | None  # None in a run without any
    opening: Opening | None = None
    guidance: Tensor | None = None  # [batch]
    expert: int | None = None
    weights: Tensor | None = None  # of the loss, [batch, 1, frames, height, width]; None if all are 1

    def arguments(self, network: type[nn.Module]) -> dict[str, Any]:
        """Those that the network's `forward` names."""
        text, extras = self.text, self.text.extras
        offered = {"y": text.tokens, "y_mask": text.mask, "fps": self.fps}
        offered |= {
            name: value for name, value in self._asdict().items() if name in OPTIONAL and value is not None
        }
        if taken := {*offered, "conditions"} & extras.keys():
            raise UserError(f"embedder: gives a tensor named {min(taken)}, which is another input's name")
        offered, parameters = offered | extras, named_parameters(network.forward)
        for name, parameter in list(parameters.items())[3:]:  # after self, x and t
            if parameter.default is parameter.empty and name not in offered:
                raise UserError(f"model: {network.__name__}.forward needs {name}. {suggest(name, offered)}")
        names = {"y", *parameters, *["fps"] * takes_any_name(network.forward)}
        return {name: value for name, value in offered.items() if name in names}


def bind(network: Any, context: Context, model: nn.Module) -> Denoise:
    """A function, or a wrapper that names no inputs, stands for `model` and gets what that does."""
    is_wrapper = not isinstance(network, nn.Module) or len(named_parameters(type(network).forward)) == 1
    arguments = context.arguments(type(model if is_wrapper else network))

    def denoise(x: Tensor, t: Tensor) -> Tensor:
        prediction = network(x, t, **arguments)
        if isinstance(prediction, Tensor) and prediction.shape == x.shape:  # or the loss would broadcast it
            return prediction
        found = list(prediction.shape) if torch.is_tensor(prediction) else type(prediction).__name__
        raise UserError(f"model: should return a tensor like its input, {list(x.shape)}, not {found}")

    return denoise
