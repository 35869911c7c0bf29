"""The shipped providers. Poetry puts a directory into the wheel only if it holds a module."""
