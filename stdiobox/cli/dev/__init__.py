"""`stdio-box dev`: a box on this machine, with no door and no settings."""
