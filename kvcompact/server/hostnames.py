"""Validates the `Host` and `Origin` headers for a server without an API key.

In DNS rebinding, a web page resolves its domain to the server, and the browser then lets it read the responses. The
`Host` header still names that domain, so only names that nobody can register in public DNS are accepted by default.
"""

import ipaddress
import re
import socket
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

LOCAL_ORIGIN_REGEX = r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?"
_LOOPBACK_PATTERNS = ("localhost", "*.localhost", "host.docker.internal", "host.containers.internal")
_PRIVATE_PATTERNS = ("*.local", "*.internal", "*.home.arpa", "*.lan", "*.localdomain")
_HOST_HEADER_PATTERN = re.compile(r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>[\w.-]+?)\.?)(?::\d*)?")
_MAX_HEADER_LENGTH = 300


@dataclass(frozen=True)
class HostPolicy:
    patterns: tuple[str, ...] = _LOOPBACK_PATTERNS
    allows_single_labels: bool = False  # Accepts names without a dot, such as a container's service name.

    @classmethod
    def from_listener(cls, host: str, address: str, allowed_hosts: Iterable[str]) -> "HostPolicy":
        """`host` is the value of --host, and `address` the IP address that it was bound to."""
        names = (_parse_hostname(name) or name.lower() for name in (host, socket.gethostname(), *allowed_hosts))
        patterns = (*_LOOPBACK_PATTERNS, *names)
        if ipaddress.ip_address(address).is_loopback:
            return cls(patterns)
        return cls((*patterns, *_PRIVATE_PATTERNS), allows_single_labels=True)

    def allows_header(self, header: str) -> bool:
        if not (name := _parse_hostname(header)):
            return False
        if _is_ip_address(name) or (self.allows_single_labels and "." not in name):
            return True
        return any(fnmatchcase(name, pattern) for pattern in self.patterns)


def is_origin_allowed(origin: str, allowed_origins: Sequence[str]) -> bool:
    return "*" in allowed_origins or origin in allowed_origins or bool(re.fullmatch(LOCAL_ORIGIN_REGEX, origin))


def _parse_hostname(header: str) -> str | None:
    match = _HOST_HEADER_PATTERN.fullmatch(header.lower()) if len(header) <= _MAX_HEADER_LENGTH else None
    return match["ipv6"] or match["name"] if match else None


def _is_ip_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
