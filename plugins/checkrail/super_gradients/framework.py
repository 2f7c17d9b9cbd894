"""How to install SuperGradients, and which kinds of plugin it takes."""

from checkrail.core.discovery import Framework, Kind

_REGISTRATION = "checkrail.super_gradients.registration"

FRAMEWORK = Framework(
    module="super_gradients",
    install_hint=(
        "Install checkrail with the extra [super-gradients], and then run "
        "`pip install --no-deps super-gradients==3.7.1 data-gradients==0.3.2`."
    ),
    kinds={
        "losses": Kind("loss: {name}", f"{_REGISTRATION}:add_loss"),
        "samplers": Kind("sampler: {name}", f"{_REGISTRATION}:add_sampler"),
        "datasets": Kind("dataset: {name}", f"{_REGISTRATION}:add_dataset"),
        "collate_functions": Kind("collate_fn: {name}", f"{_REGISTRATION}:add_collate_function"),
        "schedulers": Kind("lr_mode: {name}", f"{_REGISTRATION}:add_scheduler"),
        "dataloaders": Kind(
            "train_dataloader or val_dataloader: {name}", f"{_REGISTRATION}:add_dataloader"
        ),
        "callbacks": Kind("phase_callbacks: [{name}]", f"{_REGISTRATION}:add_callback"),
        "resolvers": Kind("${{{name}:data.yaml}}", f"{_REGISTRATION}:add_resolver"),
    },
)
