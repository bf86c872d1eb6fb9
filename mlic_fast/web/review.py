"""The page of ``review``, and the requests that it makes."""

import io
import os
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from importlib import resources
from typing import Annotated, Any, Literal

import numpy as np
import torch
from fastapi import APIRouter, FastAPI, HTTPException, Query, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field

from mlic_fast._labels import UNKNOWN
from mlic_fast.analysis.ordering import SCREEN, lowest
from mlic_fast.analysis.reviewing import Review, Screen
from mlic_fast.data import load_image
from mlic_fast.data.tags.answers import Answer

_OWN_NAMES = ("127.0.0.1", "localhost")
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_FILES = {
    "": ("web", "review.html", "text/html"),
    "review.js": ("web", "review.js", "text/javascript"),
    "review.css": ("web", "review.css", "text/css"),
    "report.css": ("report", "report.css", "text/css"),
}
_SIDES, _MOST_LABELS = {"small": 400, "large": 1600}, 40
_TARGETS = {"yes": 1, "no": 0, "unknown": UNKNOWN}
_WORDS = {target: word for word, target in _TARGETS.items()}


class Said(BaseModel):
    row: int
    label: int
    answer: Literal["yes", "no", "unknown"]


class Saving(BaseModel):
    """The ``answers`` were given while the screen had this ``label`` and these ``rows``.

    With ``accepts``, they are the screen's guesses, which replace no answer from another tab.
    """

    label: int
    rows: list[int] = Field(max_length=SCREEN)
    answers: list[Said] = Field(min_length=1, max_length=SCREEN)
    accepts: bool = False


def page_of(review: Review) -> FastAPI:
    """Pictures go by their rows, under a token that is new each time.

    So no request names a file, another site cannot guess an address, and a page that was left open
    from an earlier review cannot answer for the wrong pictures.
    """
    app, token = FastAPI(openapi_url=None), secrets.token_urlsafe(16)
    api, run, answers = APIRouter(prefix=f"/{token}"), review.run, review.answers

    @app.middleware("http")
    async def own_page_only(
        request: Request, answer: Callable[..., Awaitable[Response]]
    ) -> Response:
        host = request.headers.get("host", "")
        is_own = host.partition(":")[0] in _OWN_NAMES  # another site's name can lead here too
        if not is_own or request.headers.get("origin", f"http://{host}") != f"http://{host}":
            return JSONResponse({"detail": "only this machine's own page may ask"}, 403)
        response = await answer(request)
        response.headers.update(_HEADERS)
        return response

    @app.exception_handler(ValueError)
    @app.exception_handler(OSError)
    def refused(_: Request, error: Exception) -> Response:
        return JSONResponse({"detail": _text(str(error))}, 409)

    def check(labels: list[int], rows: list[int]) -> None:
        for values, count in (labels, len(run.labels)), (rows, answers.given):
            if not all(0 <= value < count for value in values):
                raise HTTPException(404, "there is no such picture or label")

    def shown(screen: Screen) -> dict[str, Any]:
        cards = [_card(review, row, screen.label) for row in screen.rows]
        return {"label": screen.label, "cards": cards} | _progress(review, screen.label)

    @app.get("/start")
    def start() -> dict[str, Any]:
        return {"api": f"/{token}", "labels": run.labels, "table": _text(str(answers.file))}

    @api.get("/screen")
    def get_screen(
        label: int | None = None, answered: Annotated[int | None, Query(ge=0)] = None
    ) -> dict[str, Any]:
        check([label or 0], [])
        if answered is None:
            return shown(review.screen(label))
        return shown(review.answered(label, answered))

    @api.get("/progress/{label}")
    def get_progress(label: int) -> dict[str, Any]:
        check([label], [])
        return _progress(review, label)

    @api.post("/answers")
    def save(given: Saving) -> dict[str, Any]:
        new = [Answer(each.row, each.label, _TARGETS[each.answer]) for each in given.answers]
        check([given.label, *(a.label for a in new)], [*given.rows, *(a.row for a in new)])
        new = [a for a in new if not (given.accepts and answers.reviewed[a.row, a.label])]
        review.save(screen := Screen(given.label, given.rows), new)
        return shown(screen)

    @api.post("/undo")
    def undo() -> dict[str, Any]:
        return shown(review.undo())

    @api.get("/labels/{row}")
    def get_labels(row: int, label: int) -> list[dict[str, Any]]:
        check([label], [row])
        return _all_labels(review, row, label)

    @api.get("/pictures/{size}/{row}")
    def get_picture(size: Literal["small", "large"], row: int) -> Response:
        check([], [row])
        side, levels = _SIDES[size], run.preprocessing.levels
        image = load_image(answers.paths[row], min_side=side // 2, levels=levels)
        image = image.reduce(max(max(image.size) // side, 1))  # the browser does the rest
        image.save(content := io.BytesIO(), "JPEG", quality=85, comment=b"")
        return Response(content.getvalue(), media_type="image/jpeg")

    app.include_router(api)

    @app.get("/{name:path}")
    def get_file(name: str) -> Response:
        if name not in _FILES:
            raise HTTPException(404, "there is no such page")
        package, file, kind = _FILES[name]
        return Response(
            (resources.files("mlic_fast") / package / file).read_bytes(), media_type=kind
        )

    return app


def _card(review: Review, row: int, label: int) -> dict[str, Any]:
    """A label that a person gave is shown as it is. Only an unknown one takes the run's guess."""
    target, logit = review.answers.targets[row, label], review.logits[label, row]
    saved = bool(review.answers.reviewed[row, label])
    is_guess = target == UNKNOWN and not saved
    return {
        "row": row,
        "label": label,
        "name": _text(os.path.basename(review.answers.paths[row])),  # noqa: PTH119
        "score": torch.tensor(logit).sigmoid().nan_to_num().item(),
        "answer": _WORDS[int(logit > review.cuts[label] if is_guess else target)],
        "source": "saved" if saved else "guess" if is_guess else "given",
        "doubted": bool(review.doubted[label, row]) and not saved,
    }


def _progress(review: Review, label: int) -> dict[str, Any]:
    answers = review.answers
    return {
        "counts": {
            word: int((answers.targets[:, label] == t).sum()) for word, t in _TARGETS.items()
        },
        "answers": int(np.count_nonzero(answers.reviewed)),
        "can_undo": review.can_undo,
        "scored": review.scored,
        "scoring": review.is_scoring,
        "pictures": answers.given,
        "failure": _text(review.failure),
    }


def _all_labels(review: Review, row: int, label: int) -> list[dict[str, Any]]:
    """That of the screen, the picture's own and the likeliest others, with where each was seen."""
    run, seen = review.run, dict[str, Any]()
    with suppress(ValueError):  # not every model can say where
        (seen,) = run.predict(review.answers.paths[row], threshold=0, where=True)
    costs = review.cuts - review.logits[:, row]
    costs -= 1000 * (review.answers.targets[row, : len(costs)] == 1)
    costs[label] = -np.inf
    return [
        _card(review, row, each) | {"where": seen.get(run.labels[each], ())[1:]}
        for each in lowest(costs, _MOST_LABELS).tolist()
    ]


def _text(text: str) -> str:
    """A file's name may hold bytes that are not UTF-8."""
    return text.encode(errors="replace").decode()
