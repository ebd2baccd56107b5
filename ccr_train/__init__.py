"""Networks, checkpoints and training."""
