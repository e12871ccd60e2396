"""What connects the core to a training framework."""
