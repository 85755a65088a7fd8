"""A plugin that prints the memory of a rank's passes, and the bytes that they sent to other ranks."""

import json
from functools import partial
from unittest import mock

import torch.distributed as dist

from cineloom import HOOK, Hook
from cineloom.engine.distributed.parallel import Parallel
from cineloom.engine.profiling.trials import added_memory


@HOOK.register_class()
class Meter(Hook):
    def before_train(self, training):
        passes, exchange = Parallel.passes, dist.all_to_all_single

        def counted(received, parts, group):
            self.sent += parts[1:].nbytes  # one part stays
            exchange(received, parts, group=group)

        def measured(*arguments, **named):
            self.sent = 0
            with mock.patch.object(dist, "all_to_all_single", counted):
                self.peak = added_memory(partial(passes, *arguments, **named), training.world.device)

        Parallel.passes = measured

    def after_train(self, training):
        peak = max(training.world.gather(self.peak))
        if training.world.is_main:
            print(json.dumps({"peak": peak, "sent": self.sent}))
