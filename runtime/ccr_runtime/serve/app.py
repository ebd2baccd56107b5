"""The HTTP API. It is also the worked example of embedding the runtime in an app."""

import asyncio
import io
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from fastapi import APIRouter, Depends, FastAPI, File, Form, HTTPException, Request, Response, UploadFile
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, HTMLResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel

from ccr_runtime import Canvas, CCRError, Editor, PhotoError, UsageError
from ccr_runtime.photos import TooLargeError
from ccr_runtime.photos.samples import PORTRAIT
from ccr_runtime.recipe import Recipe
from ccr_runtime.serve.cache import CanvasCache, UnknownPhotoError
from ccr_runtime.serve.guard import Guard, InMemoryRoute
from ccr_runtime.serve.reference import reference_page
from ccr_runtime.serve.settings import Settings

Result = TypeVar("Result")

_STATUSES = ((UnknownPhotoError, 404), (TooLargeError, 413), (PhotoError, 422), (UsageError, 422))
_TRIM_EVERY_S = 30


class Problem(BaseModel):
    detail: str


class Health(BaseModel):
    status: str
    backend: str


class Domains(BaseModel):
    domains: dict[str, list[str]]
    """Each domain's attributes."""
    order: list[str]
    licence: str


class FoundFace(BaseModel):
    number: int
    box: tuple[float, float, float, float]
    largest: bool


class PhotoFacts(BaseModel):
    photo_id: str
    width: int
    height: int
    format: str
    has_alpha: bool
    faces: list[FoundFace]


_PROBLEMS: dict[int | str, dict[str, Any]] = {
    status: {"model": Problem, "description": description}
    for status, description in {
        404: "This replica does not hold the photo_id: send the photo again",
        413: "The upload or the picture is too large",
        422: "A wrong field or recipe, a damaged picture, or no face",
        503: "The queue is full: try again after Retry-After seconds",
    }.items()
}
_PICTURE = _PROBLEMS | {200: {"content": {"image/*": {}}, "description": "The picture; X-Photo-Id names it"}}


class Worker:
    """Runs work on one request's photo, off the event loop."""

    def __init__(self, request: Request, content: bytes | None, photo_id: str) -> None:
        self._state, self._content, self.photo_id = request.app.state, content, photo_id

    async def run(self, work: Callable[[Canvas], Result]) -> Result:
        def with_canvas() -> Result:
            with self._state.cache.borrow(self._content, self.photo_id) as (canvas, self.photo_id):
                return work(canvas)

        return await asyncio.get_running_loop().run_in_executor(self._state.pool, with_canvas)


async def _worker(
    request: Request,
    photo: Annotated[UploadFile | None, File(description="A picture file.")] = None,
    photo_id: Annotated[
        str, Form(description="Instead of `photo`: its SHA-256, once it has been sent.")
    ] = "",
) -> Worker:
    if photo is None and not photo_id:
        raise HTTPException(422, "send a `photo` file or a `photo_id`, as multipart/form-data")
    return Worker(request, await photo.read() if photo else None, photo_id)


async def _recipe(
    recipe: Annotated[
        UploadFile | str, Form(description='JSON, such as {"edits": {"hair": {"attribute": "blond"}}}.')
    ],
) -> Recipe:
    return Recipe.from_json(recipe if isinstance(recipe, str) else await recipe.read())


OnPhoto = Annotated[Worker, Depends(_worker)]
GivenRecipe = Annotated[Recipe, Depends(_recipe)]
MaxSide = Annotated[int | None, Form(ge=1, description="Return a preview no larger than this.")]
Domain = Annotated[str, Form(description="One of GET /domains.")]

router = APIRouter(route_class=InMemoryRoute)


@router.get("/health")
async def health(request: Request) -> Health:
    """Answers at once, however long the queue is."""
    return Health(status="ok", backend=request.app.state.editor.backend)


@router.get("/domains")
async def domains(request: Request) -> Domains:
    """The domains, their attributes, the order in which edits apply, and the weights' licence."""
    editor: Editor = request.app.state.editor
    listed = {name: list(attributes) for name, attributes in editor.domains.items()}
    return Domains(domains=listed, order=list(listed), licence=editor.bundle.manifest.weights.licence)


@router.post("/edit", response_class=Response, responses=_PICTURE)
async def edit(
    worker: OnPhoto,
    recipe: GivenRecipe,
    format: Annotated[str | None, Form(description="Such as png. Default: the photo's own.")] = None,
    max_side: MaxSide = None,
) -> Response:
    """Apply a recipe to a photo and return the picture."""

    def work(canvas: Canvas) -> Response:
        start = time.perf_counter()
        picture = canvas.apply(recipe).result(max_side)
        rendered = time.perf_counter()
        content = picture.encode(format)
        edit_ms, encode_ms = 1000 * (rendered - start), 1000 * (time.perf_counter() - rendered)
        timing = f"edit;dur={edit_ms:.1f}, encode;dur={encode_ms:.1f}"
        headers = {"X-Photo-Id": worker.photo_id, "Server-Timing": timing}
        return Response(content, media_type=picture.media_type(format), headers=headers)

    return await worker.run(work)


@router.post("/faces", responses=_PROBLEMS)
async def faces(worker: OnPhoto) -> PhotoFacts:
    """The photo's faces, numbered from the left. A box is left, top, right and bottom, in upright pixels."""

    def work(canvas: Canvas) -> PhotoFacts:
        largest = max(face.side for face in canvas.faces)
        return PhotoFacts(
            photo_id=worker.photo_id,
            width=canvas.size[0],
            height=canvas.size[1],
            format=canvas.format,
            has_alpha=canvas.has_alpha,
            faces=[
                FoundFace(number=number, box=face.box, largest=face.side == largest)
                for number, face in enumerate(canvas.faces, 1)
            ],
        )

    return await worker.run(work)


@router.post("/attention", response_class=Response, responses=_PICTURE)
async def attention(
    worker: OnPhoto, recipe: GivenRecipe, domain: Domain, max_side: MaxSide = None
) -> Response:
    """Where one of the recipe's edits acts, as a grey PNG that lines up with the picture."""

    def work(canvas: Canvas) -> Response:
        stream = io.BytesIO()
        canvas.apply(recipe).attention(domain, max_side).save(stream, "PNG", compress_level=1)
        return Response(stream.getvalue(), media_type="image/png", headers={"X-Photo-Id": worker.photo_id})

    return await worker.run(work)


@router.post("/style", responses=_PROBLEMS)
async def style(worker: OnPhoto, domain: Domain) -> dict[str, Any]:
    """The style of a reference photo's largest face, as an edit to put into a recipe under its domain."""

    def work(canvas: Canvas) -> dict[str, Any]:
        own = canvas.apply(Recipe()).style(domain)
        return dict(msgspec.to_builtins(canvas.set(domain, style=own).recipe().edits[own.domain]))

    return await worker.run(work)


@router.get("/sample", response_class=FileResponse)
async def sample() -> FileResponse:
    """NASA's public-domain portrait of Eileen Collins."""
    return FileResponse(PORTRAIT)


@router.get("/docs", include_in_schema=False)
async def docs(request: Request) -> HTMLResponse:
    return HTMLResponse(reference_page(request.app.openapi()))


async def _explain(_: Request, error: Exception) -> JSONResponse:
    if isinstance(error, RequestValidationError):  # its own answer would echo the upload
        detail = "; ".join(f"{problem['loc'][-1]}: {problem['msg']}" for problem in error.errors())
        return JSONResponse({"detail": detail}, 422)
    status = next((status for kind, status in _STATUSES if isinstance(error, kind)), 500)
    return JSONResponse({"detail": str(error)}, status)


def create_app(editor: Editor, settings: Settings | None = None) -> FastAPI:
    """The API and the page. The caller owns the editor and closes it."""
    settings = settings or Settings()
    cache = CanvasCache(editor, settings.cache_mb * 1e6, int(settings.max_megapixels * 1e6))

    async def forget_idle_photos() -> None:
        while True:
            await asyncio.sleep(_TRIM_EVERY_S)
            cache.trim()

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        task = asyncio.create_task(forget_idle_photos())
        yield
        task.cancel()

    # FastAPI's own docs pages load their scripts from another site.
    app = FastAPI(title="CCR", version=version("ccr"), docs_url=None, redoc_url=None, lifespan=lifespan)
    app.state.editor, app.state.cache = editor, cache
    app.state.pool = ThreadPoolExecutor(settings.workers)
    app.include_router(router)
    app.add_middleware(Guard, settings=settings)
    for kind in (CCRError, UnknownPhotoError, RequestValidationError):
        app.add_exception_handler(kind, _explain)
    app.mount("/", StaticFiles(directory=Path(__file__).with_name("page"), html=True))
    return app
