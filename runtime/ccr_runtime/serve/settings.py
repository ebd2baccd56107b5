"""A server's limits."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    max_upload_mb: float = 50
    max_megapixels: float = 64
    cache_mb: float = 400
    workers: int = 2
    """Requests that compute at once."""
    queue: int = 30
    """Requests that may upload or wait besides those."""
    upload_timeout_s: float = 60
    allowed_hosts: tuple[str, ...] = ()
    """Names that clients reach the server by, besides `localhost` and IP addresses."""
