"""Lets torchrun start the trainer: `torchrun --nproc-per-node 8 -m ccr_train fit ...`."""

from ccr_train.cli import main

main()
