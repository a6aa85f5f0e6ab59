"""What a run would need, found without weights or devices."""
