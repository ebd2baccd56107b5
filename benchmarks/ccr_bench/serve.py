"""Times `ccr-serve` over real HTTP: python -m ccr_bench.serve [--bundle DIR] [--photo FILE]"""

import hashlib
import http.client
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Annotated

import typer

from ccr_bench.photo import standard_edits
from ccr_runtime import CCRError, Editor
from ccr_runtime.command import new_app, run_app
from ccr_runtime.photos.samples import PORTRAIT
from ccr_runtime.recipe import Recipe

PREVIEW_SIDE = 1280
CLIENTS = 16

app = new_app()


@contextmanager
def running_server(bundle: Path, *options: str) -> Iterator[tuple[int, int]]:
    """A server in a process of its own, on a free loopback port: its port and process id."""
    start = "from ccr_runtime.serve.cli import main; main()"
    command = [sys.executable, "-c", start, "--bundle", str(bundle), "--port", "0", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = next((line for line in server.stdout or () if line.startswith("serving")), None)
            if address is None:
                raise CCRError("ccr-serve did not start")
            yield int(address.strip("/\n").rpartition(":")[2]), server.pid
        finally:
            server.terminate()


def _post_edit(connection: http.client.HTTPConnection, recipe: str, photo: bytes, upload: bool) -> bytes:
    photo_id = hashlib.sha256(photo).hexdigest() if not upload else ""
    fields = {"recipe": recipe, "photo_id": photo_id, "format": "jpeg", "max_side": PREVIEW_SIDE}
    head = "--ccr-bench\r\nContent-Disposition: form-data; name="
    body = "".join(f'{head}"{name}"\r\n\r\n{value}\r\n' for name, value in fields.items()).encode()
    if upload:
        body += f'{head}"photo"; filename="photo"\r\n\r\n'.encode() + photo + b"\r\n"
    headers = {"Content-Type": "multipart/form-data; boundary=ccr-bench"}
    connection.request("POST", "/edit", body + b"--ccr-bench--\r\n", headers)
    response = connection.getresponse()
    content = response.read()
    if response.status != 200:
        raise CCRError(f"the server answered {response.status}: {content.decode()}")
    return content


def _resident_mb(pid: int) -> float:
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(pid)])) * 1024 / 1e6


@app.command()
def measure(
    bundle: Path = Path("ccr-bundle"),
    photo: Path = PORTRAIT,
    backend: str = "auto",
    rounds: Annotated[int, typer.Option(min=1, help="Of 16 clients at once, each with a new photo.")] = 5,
) -> None:
    content = photo.read_bytes()
    with Editor(bundle, backend) as editor, running_server(bundle, "--backend", backend) as (port, pid):
        steps, canvas = standard_edits(editor), editor.open(content)

        def recipe(position: int) -> str:
            edits: dict[str, dict[str, object]] = {
                step.domain: {"attribute": step.attribute} for step in steps
            }
            edits[steps[-1].domain]["strength"] = 1 - position / 50
            return json.dumps({"edits": edits})

        def client(position: int, upload: bytes | None = None) -> bytes:
            with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
                return _post_edit(connection, recipe(position), upload or content, upload is not None)

        client(0, content)
        served_ms, local_ms, pictures = [], [], []
        for position in range(CLIENTS):
            start = time.perf_counter()
            pictures.append(client(position))
            served_ms.append(1000 * (time.perf_counter() - start))
            time.sleep(0.2)  # the two processes' worker threads spin for a while after a run
            start = time.perf_counter()
            canvas.apply(Recipe.from_json(recipe(position))).result(PREVIEW_SIDE).encode("jpeg")
            local_ms.append(1000 * (time.perf_counter() - start))
            time.sleep(0.2)
        served, local = statistics.median(served_ms), statistics.median(local_ms)
        typer.echo(f"slider: {served:.1f} ms served, {local:.1f} ms on a canvas: {served / local:.2f}x")

        with ThreadPoolExecutor(CLIENTS) as pool:
            for number in range(rounds):
                # Decoders ignore trailing bytes, so these are the same picture under ids that are all new.
                uploads = [content + f"{number} {index}".encode() for index in range(CLIENTS)]
                start = time.perf_counter()
                if list(pool.map(client, range(CLIENTS), uploads)) != pictures:
                    raise CCRError(f"{CLIENTS} clients at once got other pictures than one alone")
                rate = CLIENTS / (time.perf_counter() - start)
                typer.echo(
                    f"{CLIENTS} clients: same pictures, {rate:.1f} a second, {_resident_mb(pid):.0f} MB"
                )


if __name__ == "__main__":
    run_app(app)
