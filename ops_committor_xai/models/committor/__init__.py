"""Training and validation of committor models."""
