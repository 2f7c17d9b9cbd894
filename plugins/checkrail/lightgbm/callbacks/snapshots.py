"""Save the rounds so far as a complete model: every `snapshot_freq` rounds, and on a signal."""

from __future__ import annotations

import logging
import math
import os
import shlex
import signal
import stat
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightgbm import Booster
from lightgbm.callback import CallbackEnv

from checkrail.core.codes import BAD_OPTION
from checkrail.core.errors import CheckrailError
from checkrail.core.io.outputs import Output
from checkrail.lightgbm import codes
from checkrail.lightgbm.fitting.run import Run
from checkrail.lightgbm.inputs.parameters import number
from checkrail.lightgbm.models.model_file import MODEL_FILE
from checkrail.lightgbm.models.model_text import with_record
from checkrail.lightgbm.models.stored_categories import without_unused_categories

logger = logging.getLogger(__name__)


class Snapshots:
    """A callback, to be used within a `with` block. It writes only where the parameters ask.

    Making it checks the files that the run could write.
    """

    def __init__(self, run: Run, rounds: int, finished: Callable[..., str]) -> None:
        # Before early stopping, which ends the round's callbacks.
        self.order = 29
        setup = run.setup
        self._setup = setup
        self._record, self._finished = run.record, finished
        self._model = Path(setup.params.get("output_model") or "LightGBM_model.txt")
        self._inputs = []
        if setup.earlier is not None and setup.earlier.path is not None:
            self._inputs.append(setup.earlier.path)
        self._period = setup.params.get("snapshot_freq") or 0
        self._wanted = self._period > 0 or bool(setup.params.get("output_model"))
        if self._wanted and _is_stream(self._model):
            self._wanted = False
            if self._period > 0:
                raise BAD_OPTION.refusal(
                    place="snapshot_freq",
                    problem=f"Snapshots go beside {self._model}, which is a pipe or a device.",
                    remedy="Give a file as output_model.",
                    value=self._period,
                )
        if self._wanted:
            self._check_outputs({"num_iterations": rounds, **setup.params})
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

    def _output(self, rounds: int) -> Output:
        return Output(Path(f"{self._model}.snapshot_iter_{rounds}"), MODEL_FILE, self._inputs)

    def _check_outputs(self, params: dict[str, Any]) -> None:
        """A signal may come in any round, so check every existing file that one could replace."""
        first = 1
        if self._setup.earlier is not None:
            first += self._setup.earlier.rounds
        end = first + number(params, "num_iterations", math.inf)
        self._output(first)
        for path in self._model.parent.glob("*.snapshot_iter_*"):
            name, _, rounds = path.name.rpartition(".snapshot_iter_")
            if name == self._model.name and rounds.isdecimal() and first < int(rounds) < end:
                self._output(int(rounds))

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
        env = self._last
        if env is not None:
            path = self._save(env.model, env.iteration + 1)
            left = env.end_iteration - env.iteration - 1
            finding = codes.INTERRUPTED(
                place="the run",
                problem=f"It was stopped, and its {env.iteration + 1:,} rounds are saved.",
                remedy=f"To go on, set input_model={shlex.quote(str(path))} num_iterations={left}.",
                value=env.iteration + 1,
            )
            logger.warning("%s", finding)
        signal.raise_signal(kind)

    def _save(self, booster: Booster, rounds: int) -> Path:
        setup = self._setup
        text = booster.model_to_string(-1, importance_type=setup.importance)
        record = self._record | {"snapshot": True, "params": setup.for_resuming}
        text = self._finished(text, importance=setup.importance)
        text = without_unused_categories(with_record(text, record))
        output = self._output(rounds)
        with output.open() as file:
            if not output.is_stream:
                _keep_as_private(Path(file.name), [self._model, *self._inputs])
            file.write(text.encode())
        return output.path


def _is_stream(path: Path) -> bool:
    # In Python the model itself is not written, so whatever else is at its path does no harm.
    with suppress(CheckrailError):
        return Output(path, MODEL_FILE).is_stream
    return False


def _keep_as_private(draft: Path, models: list[Path]) -> None:
    """Let nobody read a snapshot who may not read the model that it continues or will become."""
    own = draft.stat()
    mode = stat.S_IMODE(own.st_mode)
    for status in (model.stat() for model in models if os.path.isfile(model)):
        mode &= status.st_mode | stat.S_IRWXU
        if status.st_gid != own.st_gid and not status.st_mode & stat.S_IROTH:
            mode &= ~stat.S_IRWXG
    # Some file systems have no permissions.
    with suppress(OSError):
        draft.chmod(mode)
