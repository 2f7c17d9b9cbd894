import logging

import pytest


@pytest.fixture
def logged(caplog, monkeypatch):
    """detectron2's logger stops propagating once it has been set up."""
    monkeypatch.setattr(logging.getLogger("detectron2"), "propagate", True)
    return caplog
