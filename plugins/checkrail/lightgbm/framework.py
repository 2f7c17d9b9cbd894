"""How to install LightGBM, and which kinds of plugin it takes."""

from checkrail.core.discovery import Framework, Kind

FRAMEWORK = Framework(
    module="lightgbm",
    install_hint="Install checkrail with the extra [lightgbm].",
    kinds={
        "objectives": Kind("objective: {name}"),
        "schedulers": Kind("learning_rate: {{name: {name}, ...}}"),
    },
)
