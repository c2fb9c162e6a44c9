"""What the adapters for several trainers share."""
