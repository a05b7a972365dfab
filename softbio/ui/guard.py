"""Prevent clients from making the server open arbitrary paths or URLs.

Gradio downloads any URL that is sent as file data, as the input of any component, and proxies
URLs through its file route. The page needs neither.
"""

import inspect
import json
from pathlib import Path
from typing import Any

import gradio as gr
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from softbio.ui.retention import DISK_BUDGET_BYTES, evict_oldest_files, is_in_directory

_API_PREFIX = "/gradio_api/"
_PASSTHROUGH_ROUTES = (
    "upload_progress",
    "heartbeat",
    "startup-events",
    "app_id",
    "info",
    "openapi.json",
)
_EVENT_ROUTES = ("queue", "call", "cancel", "reset")
_MAX_EVENT_BYTES = 1_000_000
_MAX_UPLOAD_BYTES = DISK_BUDGET_BYTES // 2


class RequestGuard:
    """ASGI middleware that allows only the page's routes and paths in ``upload_directory``."""

    def __init__(self, app: ASGIApp, upload_directory: Path) -> None:
        self._app, self._upload_directory = app, upload_directory

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or _API_PREFIX not in scope["path"]:
            await self._app(scope, receive, send)
            return
        route = scope["path"].partition(_API_PREFIX)[2]
        name = route.partition("/")[0]
        try:
            if name == "upload":
                await self._handle_upload(scope, receive, send)
                return
            if name in _EVENT_ROUTES and scope["method"] == "POST":
                body = await _read_body(Request(scope, receive))
                event = self._parse_event(body)
                if name == "call" and "app" in scope:
                    _check_call_arguments(scope["app"].get_blocks(), route, event)
                receive = _create_replay_receiver(body, receive)
            elif route.startswith("file="):
                self._check_path(route.removeprefix("file="))
            elif name not in _PASSTHROUGH_ROUTES + _EVENT_ROUTES:
                raise HTTPException(403, "This route is disabled. See /gradio_api/openapi.json.")
        except HTTPException as error:
            await JSONResponse({"detail": error.detail}, error.status_code)(scope, receive, send)
            return
        await self._app(scope, receive, send)

    async def _handle_upload(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Forward an upload, then evict the oldest files to stay within ``DISK_BUDGET_BYTES``."""
        # Gradio answers 413 only to a parser error with these words.
        error_text = f"The upload exceeds the maximum allowed size of {_MAX_UPLOAD_BYTES:,} bytes."
        content_length = Request(scope).headers.get("content-length", "")
        if content_length.isdigit() and int(content_length) > _MAX_UPLOAD_BYTES:
            raise HTTPException(413, error_text)
        received_bytes = 0

        async def receive_within_limit() -> Message:
            """Count the body, since a chunked request declares no length."""
            nonlocal received_bytes
            message = await receive()
            received_bytes += len(message.get("body", b""))
            if received_bytes > _MAX_UPLOAD_BYTES:
                raise MultiPartException(error_text)  # Gradio then deletes the received files.
            return message

        await self._app(scope, receive_within_limit, send)
        await run_in_threadpool(evict_oldest_files, self._upload_directory, DISK_BUDGET_BYTES)

    def _check_path(self, path: object) -> None:
        if not is_in_directory(path, self._upload_directory):
            raise HTTPException(403, "This server opens only uploaded files. Upload the picture.")

    def _parse_event(self, body: bytes) -> object:
        """Parse the JSON ``body``, and check every file path in it."""

        def validate_path(fields: dict[str, Any]) -> dict[str, Any]:
            if "path" in fields:
                self._check_path(fields["path"])
            return fields

        try:
            return json.loads(body, object_hook=validate_path)
        except (ValueError, RecursionError) as error:
            raise HTTPException(400, f"The request body is not valid JSON ({error}).") from error


def _check_call_arguments(page: gr.Blocks, route: str, event: object) -> None:
    """Check ``event`` against the signature of the endpoint in ``route``.

    Gradio answers an unknown endpoint, or a missing or unknown argument, with a bare 500.
    """
    functions = {fn.api_name: fn.fn for fn in page.fns.values() if fn.api_visibility == "public"}
    name = route.removeprefix("call/").removeprefix("v2/").strip("/")
    if name not in functions:
        raise HTTPException(404, f"No endpoint is named {name!r}. Use: {', '.join(functions)}.")
    parameters = inspect.signature(functions[name]).parameters
    hint = f"/{name} takes: {', '.join(parameters) or 'no arguments'}."
    if not isinstance(event, dict):
        raise HTTPException(422, f"The request body is not a JSON object. {hint}")
    if not route.startswith("call/v2/"):
        if not isinstance(data := event.get("data"), list) or len(data) < len(parameters):
            raise HTTPException(422, f"'data' is not a list of {len(parameters)} values. {hint}")
        return
    for key in event:
        if key not in parameters and key != "oauth_token":  # Gradio consumes that key.
            raise HTTPException(422, f"Unknown argument {key!r}. {hint}")
    for key, parameter in parameters.items():
        if key not in event and parameter.default is parameter.empty:
            raise HTTPException(422, f"Missing argument {key!r}. {hint}")


async def _read_body(request: Request) -> bytes:
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > _MAX_EVENT_BYTES:
            raise HTTPException(413, f"The request body exceeds {_MAX_EVENT_BYTES:,} bytes.")
    return body


def _create_replay_receiver(body: bytes, receive: Receive) -> Receive:
    pending: list[Message] = [{"type": "http.request", "body": body, "more_body": False}]

    async def receive_message() -> Message:
        return pending.pop() if pending else await receive()

    return receive_message
