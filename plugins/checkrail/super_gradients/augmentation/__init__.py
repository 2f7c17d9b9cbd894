"""Stock's detection augmentations, in 8 bits throughout and with their boxes right."""
