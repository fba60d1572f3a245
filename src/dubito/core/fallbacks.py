"""Telling the ``dubito`` logger when work takes a slower path. The results are the same, so the level is INFO."""

import logging
from functools import lru_cache


@lru_cache(maxsize=1024)
def log_fallback(what: str, reason: str) -> None:
    """Each message is logged once."""
    logging.getLogger("dubito").info("%s, because %s.", what, reason)
