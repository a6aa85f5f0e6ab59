"""What a run would need in each layout, found without weights or devices."""
