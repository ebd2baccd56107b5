"""`ccr-serve`: the page and the HTTP API."""

import socket
from pathlib import Path
from typing import Annotated

import typer

from ccr_runtime import Editor
from ccr_runtime.command import new_app, run_app
from ccr_runtime.errors import CCRError, needs_extra
from ccr_runtime.photos.reading import silence_decoders
from ccr_runtime.photos.samples import PORTRAIT
from ccr_runtime.serve.settings import Settings

app = new_app()


@app.command()
def serve(
    bundle: Annotated[Path, typer.Option(help="A folder made by ccr-export.")] = Path("ccr-bundle"),
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    host: Annotated[str, typer.Option(help="The address to listen on. There is no login.")] = "127.0.0.1",
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A DNS name that clients use for this server.")
    ] = None,
    backend: Annotated[str, typer.Option(help="auto, cuda, tensorrt, openvino or onnxruntime.")] = "auto",
    int8: Annotated[bool, typer.Option(help="Run the bundle's INT8 graphs, if it has them.")] = True,
    workers: Annotated[int, typer.Option(min=1, help="Requests that compute at once.")] = Settings.workers,
    queue: Annotated[int, typer.Option(min=0, help="Requests that may wait; more get 503.")] = Settings.queue,
    max_upload_mb: Annotated[float, typer.Option(min=0.01, max=2000)] = Settings.max_upload_mb,
    max_megapixels: Annotated[float, typer.Option(min=0.01, max=200)] = Settings.max_megapixels,
    cache_mb: Annotated[float, typer.Option(min=0, help="Memory for recent photos.")] = Settings.cache_mb,
) -> None:
    """Serve a page to try the editor, and an HTTP API to embed it."""
    with needs_extra("serve"):
        import python_multipart  # noqa: F401  (FastAPI would miss it only when it builds the routes)
        import uvicorn

        from ccr_runtime.serve.app import create_app

    settings = Settings(
        max_upload_mb, max_megapixels, cache_mb, workers, queue, allowed_hosts=(host, *(allow_host or ()))
    )
    silence_decoders()
    with _listen(host, port) as listener, Editor(bundle, backend, int8=int8) as editor:
        _warm_up(editor)
        server = uvicorn.Server(uvicorn.Config(create_app(editor, settings), log_level="warning", ws="none"))
        for name, reason in editor.skipped.items():
            typer.echo(f"skipped {name}: {reason}")
        address = f"[{host}]" if ":" in host else host
        typer.echo(f"serving with {editor.backend} on http://{address}:{listener.getsockname()[1]}/")
        server.run([listener])


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise CCRError(f"cannot listen on {host}:{port} ({error.strerror}); try another --port") from error
    # Connections inherit this. Without it a small answer can wait 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _warm_up(editor: Editor) -> None:
    """Engines load on first use, which should not be a user's request."""
    canvas = editor.open(PORTRAIT)
    for domain, attributes in editor.domains.items():
        canvas.set(domain, attributes[0])
    canvas.result().encode()


def main() -> None:
    run_app(app)
