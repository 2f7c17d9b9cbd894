"""A plain NeMo training script, since NeMo's wheel ships none. Everything else is in the config."""

from lightning.pytorch import Trainer
from nemo.collections.asr.models import EncDecCTCModelBPE
from nemo.core.config import hydra_runner
from omegaconf import DictConfig


@hydra_runner(config_path=None)
def main(cfg: DictConfig) -> None:
    trainer = Trainer(**cfg.trainer)
    model = EncDecCTCModelBPE(cfg=cfg.model, trainer=trainer)
    trainer.fit(model)
    model.save_to("model.nemo")
    print(f"Trained {trainer.global_step} steps, and wrote model.nemo")


if __name__ == "__main__":
    main()
