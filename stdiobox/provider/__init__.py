"""What a provider directory says: descriptor, command, locks, snapshot and catalog."""
