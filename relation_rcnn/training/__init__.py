"""Training: the trainer, its step, hooks and solver, and starting several processes."""
