"""What one training step does. SFT is here, and other algorithms live in their apps."""
