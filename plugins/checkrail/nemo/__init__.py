"""2D bucketing for NeMo that accounts for every utterance. It is used from YAML alone."""

from checkrail.core.discovery import Framework, Kind

__all__: list[str] = []

_REGISTRATION = f"{__name__}.registration"

FRAMEWORK = Framework(
    module="nemo",
    install_hint="Install checkrail with the extra [nemo].",
    kinds={
        "inputs": Kind("input_cfg: [{{type: {name}, ...}}]", f"{_REGISTRATION}:add_input"),
        "resolvers": Kind("${{{name}:...}}", f"{_REGISTRATION}:add_resolver"),
        "schedulers": Kind("sched: {{name: {name}, ...}}", f"{_REGISTRATION}:add_scheduler"),
    },
)
