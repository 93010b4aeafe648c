"""Training, inference, checkpoints and export: what the scripts and the command call."""
