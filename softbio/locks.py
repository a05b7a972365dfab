"""Locks that a forked process does not inherit in a held state."""

import os
import threading


def create_fork_safe_lock() -> threading.Lock:
    """Return a lock that is acquired around every fork, as ZeroGPU requires. It is never freed."""
    lock = threading.Lock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )
    return lock
