"""JSON as the server writes it.

Invariant: it is ASCII, so a lone surrogate cannot break it, and no client finds a line end inside an event.
"""

import json
from collections.abc import Mapping

from starlette.responses import Response

to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def json_response(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(value), status, headers, "application/json")


def to_event(value: object) -> str:
    """One server-sent event."""
    return f"data: {to_json(value)}\n\n"
