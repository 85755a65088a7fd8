"""Keeps `report.html` in the run folder up to date."""

import logging
import math
import time
from collections.abc import Mapping

from ...utils.config.schema import Every
from ...utils.errors import UserError
from ...utils.interfaces.training import Hook, Training
from ..report import write_report
from ..run_folder import REPORT

log = logging.getLogger(__name__)

INTERVAL = 60.0  # seconds between refreshes that only extend the curves
PAUSE_FACTOR = 50  # a refresh waits this many times as long as the last one took, so it costs at most 2%


class Report(Hook):
    def __init__(self, previews_every: Every) -> None:
        self._previews_every = previews_every
        self._written, self._cost = -math.inf, 0.0
        self._has_news = self._is_stale = False

    def after_step(self, training: Training) -> None:
        previewed = training.step == 1 or training.due(self._previews_every)
        if training.world.is_main and self._previews_every and previewed:
            self._has_news = self._is_stale = True

    def after_log(self, training: Training, values: Mapping[str, float]) -> None:
        self._is_stale = True
        self._has_news |= any(name.startswith("val_") for name in values)
        pause = max(PAUSE_FACTOR * self._cost, 0 if self._has_news else INTERVAL)
        if time.monotonic() - self._written >= pause:
            self._write(training)

    def after_train(self, training: Training) -> None:
        if self._is_stale:
            self._write(training)

    def _write(self, training: Training) -> None:
        started = time.monotonic()
        try:
            write_report([training.run_dir], training.run_dir / REPORT)
        except UserError as error:  # a page is not worth a run
            log.warning("%s is not refreshed: %s", REPORT, error)
        self._written = time.monotonic()
        self._cost, self._has_news, self._is_stale = self._written - started, False, False
