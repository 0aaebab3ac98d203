"""The HTTP interface and the live page."""

import asyncio
import secrets
from collections.abc import Callable
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import HTMLResponse, JSONResponse, Response
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from fastapi_offline import FastAPIOffline
from pydantic import BaseModel
from starlette.concurrency import run_in_threadpool

from acquisition import __version__, pages
from acquisition.errors import InputError
from acquisition.testbed import Testbed
from positioning.model import Model
from positioning.serving import request_body
from positioning.serving.messages import Position, Update, serialise_locations

_REQUEST_BODY_SCHEMA = {
    "required": True,
    "content": {
        "application/octet-stream": {"schema": {"type": "string", "format": "binary"}},
        "application/json": {"schema": request_body.JsonCsi.model_json_schema()},
    },
}


class Located(BaseModel):
    positions: list[Position]


def create_app(
    model: Model,
    testbed: Testbed,
    get_latest_update: Callable[[], Update],
    host: str,
    token: str | None,
) -> FastAPI:
    """Return the application. With a `token`, every route that returns data requires it."""
    app = FastAPIOffline(
        title="Positioning",
        version=__version__,
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None},
    )
    if not token:  # Prevents DNS rebinding, by which another site's page could reach loopback.
        app.add_middleware(TrustedHostMiddleware, allowed_hosts=[host, "localhost", "127.0.0.1"])
    api = APIRouter(dependencies=[Depends(_create_token_check(token))] if token else [])
    live_html = pages.render_page("positioning", "live.html", title="Live positions")
    worker_slots, large_body_lock = asyncio.Semaphore(4), asyncio.Lock()

    def locate_body(body: bytes, as_json: bool) -> Response:
        try:
            csi = request_body.parse_json(body) if as_json else request_body.parse_npy(body)
            return JSONResponse({"positions": serialise_locations(model.locate(csi))})
        except InputError as error:  # If raised, its traceback would keep the body in memory.
            return JSONResponse({"detail": str(error)}, 422)

    @api.post(
        "/locate", response_model=Located, openapi_extra={"requestBody": _REQUEST_BODY_SCHEMA}
    )
    async def locate(request: Request) -> Response:
        """Locate one complex (antennas, subcarriers) CSI matrix or a batch, as .npy or JSON."""
        async with request_body.receive_body(request, large_body_lock) as body, worker_slots:
            return await run_in_threadpool(locate_body, body, request_body.is_json(request))

    @api.get("/positions")
    async def current() -> Update:
        """The current positions. If they are unknown, `users` is empty and `problem` is set."""
        return get_latest_update()

    @api.get("/health")
    async def health() -> dict[str, Any]:
        """Whether frames are being located. /locate works either way."""
        update = get_latest_update()
        counts = update.model_dump(include={"problem", "advice", "frames", "dropped"})
        return {"live": bool(update.users), **counts}

    @api.get("/model")
    async def description() -> dict[str, Any]:
        """The model's metadata, and its covered area as (x, y, width, depth) rectangles in mm."""
        return {
            **model.metadata.model_dump(mode="json", by_alias=True),
            "name": model.directory.resolve().name,
            "floor_mm": model.locator.coverage.to_rectangles_mm(),
            "testbed": {
                **testbed.model_dump(include={"name", "simulated", "antennas_mm"}),
                "areas_mm": [table.get_corners_mm().tolist() for table in testbed.tables],
            },
        }

    @app.get("/", include_in_schema=False)
    async def live_page() -> HTMLResponse:
        return HTMLResponse(live_html)

    app.include_router(api)
    return app


def _create_token_check(token: str) -> Callable[..., Any]:
    bearer = Depends(HTTPBearer(auto_error=False))

    async def check_token(
        credentials: Annotated[HTTPAuthorizationCredentials | None, bearer],
    ) -> None:
        if not credentials or not secrets.compare_digest(
            credentials.credentials.encode(), token.encode()
        ):
            message = "Send the server's token: Authorization: Bearer TOKEN."
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})

    return check_token
