"""Launch, spawner, slots, confinement and the installer."""
