"""Sandboxed jobs as callers: their sockets, their placeholder endpoint, and the operator's control socket."""
