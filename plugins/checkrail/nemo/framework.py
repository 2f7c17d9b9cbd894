"""How to install NeMo, and which kinds of plugin it takes."""

from checkrail.core.discovery import Framework, Kind

_REGISTRATION = "checkrail.nemo.registration"

FRAMEWORK = Framework(
    module="nemo",
    install_hint="Install checkrail with the extra [nemo].",
    kinds={
        "inputs": Kind("input_cfg: [{{type: {name}, ...}}]", f"{_REGISTRATION}:add_input"),
        "resolvers": Kind("${{{name}:...}}", f"{_REGISTRATION}:add_resolver"),
        "schedulers": Kind("sched: {{name: {name}, ...}}", f"{_REGISTRATION}:add_scheduler"),
    },
)
