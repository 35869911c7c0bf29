"""Launch, spawner, slots, confinement and the installer.

The process that stays root is `root_spawner`. It and the modules it imports use only the standard
library, and little of that: its memory counts, and so does every line that root runs.
"""
