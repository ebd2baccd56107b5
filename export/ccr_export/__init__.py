"""From a checkpoint to a bundle of engines."""
