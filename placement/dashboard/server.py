"""Serves the page and its answers. It only reads, and no part of a request ever becomes a path."""

from __future__ import annotations

import errno
import ipaddress
import socket

import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware, RequestResponseEndpoint
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, JSONResponse, Response
from starlette.routing import Route

from dataflow.errors import DataflowError, InvalidArgumentError, NotFoundError, UnavailableError
from dataflow.support import system
from placement.dashboard.answers import answer
from placement.dashboard.page import MEDIA_TYPES, assets, page
from placement.dashboard.reader import Logs

_HEADERS = {
    "Cache-Control": "no-cache",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise UnavailableError(
                f"Port {port} is in use, perhaps by another dashboard. "
                "Choose another with --port, or any free one with --port 0."
            ) from None
        raise InvalidArgumentError(f"Cannot listen on {host}, port {port}: {error}.") from None


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def serve(logs: Logs, listener: socket.socket, host: str) -> None:
    """Until interrupted. `host` is the name that was asked for."""
    app = application(logs, host if is_loopback(listener.getsockname()[0]) else None)
    # A header must not be able to change which port a request seems to come from.
    config = uvicorn.Config(
        app, log_level="warning", ws="none", timeout_graceful_shutdown=2, proxy_headers=False
    )
    uvicorn.Server(config).run([listener])


def application(logs: Logs, loopback_name: str | None) -> Starlette:
    files = assets()
    html = page(lambda name, _: f"./static/{name}", str(logs.root))

    async def guard(request: Request, proceed: RequestResponseEndpoint) -> Response:
        # Any web page can point a name of its own at loopback, but not hide that it did.
        host = _without_port(request.headers.get("host", "")).lower()
        if loopback_name and not (is_loopback(host) or host == loopback_name.lower()):
            return JSONResponse({"error": "Open the dashboard as localhost or 127.0.0.1."}, 403)
        if loopback_name and _is_from_another_user(request) and not system.is_public(logs.root):
            refusal = "These runs are another user's, and their folder is closed to you."
            return JSONResponse({"error": refusal}, 403)
        response = await proceed(request)
        response.headers.update(_HEADERS)
        return response

    def static(request: Request) -> Response:
        if path := files.get(request.path_params["name"]):
            return FileResponse(path, media_type=MEDIA_TYPES[path.suffix])
        return JSONResponse({"error": "There is no such file."}, 404)

    def api(request: Request) -> Response:
        question, asked = request.path_params["question"], request.query_params
        try:
            text = answer(logs, question, asked.get("run", ""), asked.get("plan", ""))
        except DataflowError as error:
            status = 404 if isinstance(error, NotFoundError) else 422
            return JSONResponse({"error": str(error).encode(errors="replace").decode()}, status)
        kind = "text/plain" if question in ("dot", "graphml") else "application/json"
        return Response(text, media_type=kind)

    routes = [
        Route("/", lambda _: HTMLResponse(html)),
        Route("/static/{name:path}", static),
        Route("/api/{question}", api),
    ]
    return Starlette(routes=routes, middleware=[Middleware(BaseHTTPMiddleware, dispatch=guard)])


def _is_from_another_user(request: Request) -> bool:
    """Everyone on a shared machine can reach its loopback address. Root can read anything."""
    if request.client is None or not (server := request.scope.get("server")):
        return False
    return bool(system.connecting_users(request.client.port, server[1]) - {0, system.user()})


def _without_port(host: str) -> str:
    name, colon, port = host.rpartition(":")
    return (name if colon and port.isdigit() else host).removeprefix("[").removesuffix("]")
