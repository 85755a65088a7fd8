"""A task in whose one loss gradients run through the model, a trained twin and a frozen one, in turns."""

import random

from cineloom import TASK, Trained
from cineloom.modules.post_training.base import PostTraining


@TASK.register_class()
class Chained(PostTraining):
    def __init__(self, **settings):
        super().__init__(**settings)
        self.critic = self.twin(is_trained=True)

    def named_networks(self):
        return super().named_networks() | {"critic": Trained(self.critic)}

    def loss(self, model, batch, step=None):
        latents, context = self.prepare(model, batch)
        t, context = self.draw_timesteps(model, latents, context, step)
        x = self.diffusion.add_noise(latents, t)
        # So one rank may call only the critic, while another calls the model too.
        for network in [model, self.teacher, self.critic, model][2 * (random.random() < 0.3) :][:3]:
            x = x + self.denoiser(network, context)(x, t)
        return (self.denoiser(self.critic, context)(x, t) - latents).square()
