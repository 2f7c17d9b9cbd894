"""The steps of `CheckedPPYoloELoss`. They need torch, but not SuperGradients."""
