"""Save the rounds so far as a complete model: every `snapshot_freq` rounds, and on a signal."""

from __future__ import annotations

import logging
import signal
import threading
from pathlib import Path
from typing import Any

from lightgbm import Booster
from lightgbm.callback import CallbackEnv

from checkrail.core.findings import VALUE, warning
from checkrail.core.io.outputs import atomic_write
from checkrail.lightgbm.fitting.finishing import with_link, with_record
from checkrail.lightgbm.fitting.parameters import number
from checkrail.lightgbm.fitting.setup import Setup

logger = logging.getLogger(__name__)


class Snapshots:
    """A callback, to be used within a `with` block. It writes only where the parameters ask."""

    def __init__(self, setup: Setup) -> None:
        # Before early stopping, which ends the round's callbacks.
        self.order = 29
        self._setup = setup
        self._period = int(number(setup.params, "snapshot_freq", 0))
        self._wanted = self._period > 0 or bool(setup.params.get("output_model"))
        self._handlers: dict[int, Any] = {}
        self._signal: int | None = None
        self._last: CallbackEnv | None = None

    def __enter__(self) -> Snapshots:
        # Python lets only its main thread handle signals.
        if self._wanted and threading.current_thread() is threading.main_thread():
            for kind in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(kind) not in (signal.SIG_IGN, None):
                    self._handlers[kind] = signal.signal(kind, self._defer)
        return self

    def __exit__(self, *raised: object) -> None:
        self._restore_handlers()
        self._stop_if_asked()

    def __call__(self, env: CallbackEnv) -> None:
        self._last = env
        if self._period > 0 and (env.iteration + 1) % self._period == 0:
            self._save(env.model, env.iteration + 1)
        self._stop_if_asked()

    def _defer(self, kind: int, frame: object) -> None:
        """The round is finished first. A second signal meets the program's own handler."""
        self._signal = kind
        self._restore_handlers()

    def _restore_handlers(self) -> None:
        while self._handlers:
            signal.signal(*self._handlers.popitem())

    def _stop_if_asked(self) -> None:
        kind, self._signal = self._signal, None
        if kind is None:
            return
        if (env := self._last) is not None:
            path = self._save(env.model, env.iteration + 1)
            left = env.end_iteration - env.iteration - 1
            problem = f"was stopped, and its {VALUE} rounds are saved"
            remedy = f"To go on, set input_model={path} num_iterations={left}."
            logger.warning(
                "%s", warning("interrupted", "the run", env.iteration + 1, problem, remedy)
            )
        signal.raise_signal(kind)

    def _save(self, booster: Booster, rounds: int) -> Path:
        setup = self._setup
        text = booster.model_to_string(-1, importance_type=setup.importance)
        if setup.metrics is not None:
            text = with_link(text, setup.outputs)
        name = setup.params.get("output_model") or "LightGBM_model.txt"
        with atomic_write(path := Path(f"{name}.snapshot_iter_{rounds}")) as file:
            file.write(with_record(text, setup.record | {"snapshot": True}).encode())
        return path
