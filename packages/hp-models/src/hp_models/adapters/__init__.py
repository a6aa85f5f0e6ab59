"""Parameter-efficient fine-tuning with LoRA."""
