"""The interface of ``serve``: a picture in, and its tags out."""

import asyncio
import io
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

from fastapi import FastAPI, HTTPException, Query, Request
from fastapi.responses import JSONResponse
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field
from starlette.datastructures import UploadFile
from starlette.requests import ClientDisconnect
from starlette.types import Message

from mlic_fast import __version__
from mlic_fast.inference import Run
from mlic_fast.web.batcher import Batcher

_MANY_IMAGES = 1 << 30  # so that it takes the engine of a long job
_SECONDS_OF_SILENCE = 30
_BINARY = {"type": "string", "format": "binary"}
_BODY = {
    "image/*": {"schema": _BINARY},
    "multipart/form-data": {"schema": {"type": "object", "properties": {"image": _BINARY}}},
}


class Choices(BaseModel):
    model_config = ConfigDict(extra="forbid")

    threshold: float | None = Field(None, ge=0, le=1, description="In place of the run's own.")
    top_k: int | None = Field(None, ge=1, description="The picture's K best labels.")
    where: bool = Field(False, description="Also give the x and y, from 0 to 1, of each label.")
    only: list[str] = Field([], description="Give only these labels.")
    exclude: list[str] = Field([], description="Never give these labels.")


class Prediction(BaseModel):
    labels: dict[str, float] = Field(description="Each label's score, the highest first.")
    where: dict[str, tuple[float, float]] | None = None
    unfamiliar: bool = Field(
        description="Unlike the training pictures. A blank frame has no labels."
    )


class Health(BaseModel):
    status: str
    labels: list[str]
    by_name: list[str] = Field(description="Labels whose scores are not measured probabilities.")


class Refusal(BaseModel):
    detail: str


def api_of(run: Run, most_bytes: int) -> FastAPI:
    """The model has run once by the time that this returns."""
    run.extractor(_MANY_IMAGES)
    (batcher := Batcher(run)).submit(_first_picture(), {}).result()

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        batcher.close()

    # The framework's pages of documentation would load scripts from other sites.
    app = FastAPI(
        title="mlic-fast", version=__version__, docs_url=None, redoc_url=None, lifespan=lifespan
    )
    health = Health(status="ok", labels=run.labels, by_name=run.by_name)

    @app.get("/health", summary="Whether it is up, and its labels")
    async def get_health() -> Health:
        return health

    @app.post(
        "/predict",
        summary="The tags of one picture",
        response_model=Prediction,
        responses={status: {"model": Refusal} for status in (400, 408, 413)},
        openapi_extra={"requestBody": {"required": True, "content": _BODY}},
    )
    async def predict(request: Request, choices: Annotated[Choices, Query()]) -> JSONResponse:
        picture = await _picture(request, most_bytes)
        options: dict[str, Any] = choices.model_dump(exclude_defaults=True)
        try:
            tags = await asyncio.wrap_future(batcher.submit(picture, options))
        except ValueError as error:
            raise HTTPException(400, str(error)) from None
        return JSONResponse(tags.as_json(choices.where))

    return app


async def _picture(request: Request, most_bytes: int) -> bytes:
    """The whole body, or the one file of a form."""
    too_large = HTTPException(413, f"the body is over the limit of {most_bytes:,} bytes")
    if int(request.headers.get("content-length", 0)) > most_bytes:
        raise too_large
    received = 0

    async def receive() -> Message:
        nonlocal received
        message = await asyncio.wait_for(request.receive(), _SECONDS_OF_SILENCE)
        if (received := received + len(message.get("body", b""))) > most_bytes:
            raise too_large
        return message

    limited = Request(request.scope, receive)
    try:
        if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
            return await limited.body()
        async with limited.form() as form:
            files = [part for _, part in form.multi_items() if isinstance(part, UploadFile)]
            if len(files) != 1:
                raise HTTPException(400, f"the form must hold one file, and not {len(files)}")
            if misplaced := sorted(form.keys() & Choices.model_fields.keys()):
                raise HTTPException(400, f"{misplaced[0]} goes in the query, and not in the form")
            return await files[0].read()
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, "the body stopped before its end") from None
    except ValueError as error:
        raise HTTPException(400, f"the form is malformed: {error}") from None


def _first_picture() -> bytes:
    Image.new("RGB", (8, 8)).save(content := io.BytesIO(), "JPEG")
    return content.getvalue()
