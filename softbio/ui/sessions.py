"""Per-session state on the server, within a memory budget."""

import threading
import time
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any

#: The limit on the total size of all session caches.
MEMORY_BUDGET_BYTES = 1_000_000_000


@dataclass
class Session:
    """The server-side state of one tab in one browser session."""

    latest_action_number: int = 0
    #: The tab's latest results, for reuse. They may be evicted at any time.
    cache: Any = None
    cache_bytes: int = 0
    last_used: float = field(default_factory=time.time)


class SessionStore:
    """All sessions, least recently used first."""

    def __init__(self, budget_bytes: int = MEMORY_BUDGET_BYTES) -> None:
        self._budget_bytes, self._lock = budget_bytes, threading.Lock()
        self._sessions: OrderedDict[tuple[str, str], Session] = OrderedDict()

    def register_action(self, session_id: str, tab_name: str, action_number: int) -> Session:
        """Record ``action_number``, which supersedes the session's earlier actions."""
        with self._lock:
            session = self._sessions.setdefault((session_id, tab_name), Session())
            self._sessions.move_to_end((session_id, tab_name))
            session.latest_action_number = max(session.latest_action_number, action_number)
            session.last_used = time.time()
            return session

    def set_cache(self, session: Session, cache: object, cache_bytes: int) -> None:
        """Store ``cache`` in ``session``. If over budget, evict other caches, oldest first."""
        with self._lock:
            session.cache, session.cache_bytes = cache, cache_bytes
            excess_bytes = (
                sum(entry.cache_bytes for entry in self._sessions.values()) - self._budget_bytes
            )
            for other in self._sessions.values():
                if excess_bytes > 0 and other.cache_bytes and other is not session:
                    excess_bytes -= other.cache_bytes
                    other.cache, other.cache_bytes = None, 0

    def evict_idle(self, cutoff_time: float) -> None:
        """Remove the sessions that were last used before ``cutoff_time``."""
        with self._lock:
            for key, session in list(self._sessions.items()):
                if session.last_used < cutoff_time:
                    del self._sessions[key]
