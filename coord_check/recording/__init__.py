"""What is measured during a training step of the real models."""
