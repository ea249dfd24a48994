"""The names of the served model, and its entry in /v1/models."""

import time
from collections.abc import Sequence
from datetime import UTC, datetime

from kvcompact.messages import Json
from kvcompact.server.errors import ApiError


class ServedModel:
    def __init__(self, names: Sequence[str], settings: Json, forward_unknown_names: bool) -> None:
        self.names = names
        self.default_name = names[0]
        self._settings = settings
        self._forward_unknown_names = forward_unknown_names
        self._created_at = int(time.time())

    def check_name(self, name: str | None) -> None:
        if name and name not in self.names and not self._forward_unknown_names:
            hint = f"this server has {', '.join(self.names)}; --served-model-name adds names"
            raise ApiError(404, f"there is no model {name[:200]!r}: {hint}", "model", "model_not_found")

    def get_upstream_name(self, name: str | None) -> str | None:
        """Return the name to send to an upstream server: None for one of `names`, which that server does not know."""
        return None if name in self.names else name

    def build_card(self, name: str) -> Json:
        """Return the model object, with OpenAI's fields, Anthropic's fields and the server's settings."""
        return {
            "id": name,
            "object": "model",
            "created": self._created_at,
            "owned_by": "kvcompact",
            "type": "model",
            "display_name": name,
            "created_at": datetime.fromtimestamp(self._created_at, UTC).isoformat(),
            "lifecycle": "active",
            **self._settings,
        }
