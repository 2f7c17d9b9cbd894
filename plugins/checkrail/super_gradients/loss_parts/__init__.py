"""The steps of `CheckedPPYoloELoss`: checking targets, assigning anchors, and the loss terms."""
