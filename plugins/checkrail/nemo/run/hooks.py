"""The moments at which the callback calls a run. The base class does nothing at any of them."""

from __future__ import annotations

from checkrail.nemo.run.progress import Progress


class Run:
    resumes_within_epochs = False

    def start(self, progress: Progress, *, resumed: bool) -> None:
        """The schedulers exist, and Lightning has not yet read the loader."""

    def before_training(self) -> None:
        """Lightning has worked out when it would validate."""

    def before_epoch(self) -> None:
        """Lightning is about to start a pass over the loader."""

    def before_batch(self, number: int) -> None:
        """`number` counts from the start of the epoch."""

    def after_epoch(self) -> None:
        """Checkpoints of the epoch's end come after this."""

    def after_training(self) -> None:
        """The last checkpoint comes after this."""
