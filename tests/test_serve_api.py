"""`ccr-serve`'s API."""

import hashlib
import json
import socket
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from fastapi.testclient import TestClient
from PIL import Image

from ccr_runtime import Editor
from ccr_runtime.serve.app import create_app
from ccr_runtime.serve.settings import Settings
from photo_support import decoded, encoded, head, pair
from support import DOMAINS, command

PHOTO = encoded(head())
PHOTO_ID = hashlib.sha256(PHOTO).hexdigest()


@pytest.fixture(scope="module")
def editor(tiny_bundle):
    with Editor(tiny_bundle, "onnxruntime") as editor:
        yield editor


def serve(editor, **settings):
    return TestClient(create_app(editor, Settings(**settings)), base_url="http://localhost")


def recipe(**edit):
    return json.dumps({"edits": {"hair": {"attribute": "blond", **edit}}})


def post(client, path="/edit", photo=PHOTO, headers=None, **fields):
    files = {"photo": ("me.png", photo)} if photo is not None else None
    return client.post(path, files=files, data={"recipe": recipe(), **fields}, headers=headers)


def test_it_describes_itself(editor):
    client = serve(editor)
    assert client.get("/health").json() == {"status": "ok", "backend": "onnxruntime"}
    assert client.get("/domains").json()["domains"] == DOMAINS
    assert {"/edit", "/faces", "/attention", "/style"} <= set(client.get("/openapi.json").json()["paths"])
    assert "POST /edit" in client.get("/docs").text and "max_side" in client.get("/docs").text


def test_an_edit_is_the_canvass_and_the_photo_is_sent_once(editor):
    client, canvas = serve(editor), editor.open(PHOTO).set("hair", "blond")
    assert post(client, photo=None, photo_id=PHOTO_ID).status_code == 404
    first = post(client)
    assert first.content == canvas.result().encode()
    assert (first.headers["content-type"], first.headers["x-photo-id"]) == ("image/png", PHOTO_ID)
    with mock.patch.object(editor, "encode", side_effect=AssertionError("encoded again")):
        second = post(
            client, photo=None, photo_id=PHOTO_ID, recipe=recipe(seed=1), format="jpg", max_side=100
        )
    assert second.content == canvas.set("hair", "blond", seed=1).result(100).encode("jpeg")
    as_file = client.post("/edit", files={"photo": PHOTO, "recipe": ("r.json", recipe())})
    assert as_file.content == first.content


def test_faces_styles_and_attention(editor):
    client, two = serve(editor), encoded(pair())
    facts = post(client, "/faces", two).json()
    assert [(face["number"], face["largest"]) for face in facts["faces"]] == [(1, False), (2, True)]
    text = json.dumps({"face": 1, "edits": {"bangs": post(client, "/style", domain="Bangs").json()}})
    canvas = editor.open(two, face=1).set("bangs", reference=PHOTO)
    assert post(client, photo=two, recipe=text).content == canvas.result().encode()
    shown = post(client, "/attention", two, recipe=text, domain="bangs").content
    assert np.array_equal(decoded(shown), canvas.attention("bangs"))


def test_bad_requests_get_a_short_answer(editor):
    client = serve(editor, max_upload_mb=0.5, max_megapixels=1)
    form = {"content-type": "multipart/form-data; boundary=x"}
    unbounded = iter(
        [b'--x\r\nContent-Disposition: form-data; name="photo"; filename="a"\r\n\r\n', bytes(600_000)]
    )
    for response, status, message in [
        (post(client, photo=bytes(600_000)), 413, "0.5 MB"),
        (client.post("/edit", content=unbounded, headers=form), 413, "0.5 MB"),
        (post(client, photo=encoded(Image.new("L", (1001, 1000)))), 413, "1 megapixels"),
        (client.post("/edit", content=b"nonsense", headers=form), 422, "cannot be read"),
        (client.post("/edit", json={}), 422, "multipart"),
        (post(client, photo=None), 422, "photo_id"),
        (post(client, photo=b"text"), 422, "not a picture"),
        (post(client, photo=encoded(Image.new("L", (64, 64)))), 422, "no face"),
        (post(client, recipe="{"), 422, "not a valid recipe"),
        (post(client, recipe=recipe(attribute="green")), 422, "choose from"),
        (post(client, recipe='{"face": 9}'), 422, "no face 9"),
        (post(client, format="pdf"), 422, "unknown picture format"),
        (post(client, max_side=0), 422, "max_side"),
        (post(client, "/attention", domain="bangs"), 422, "no edit"),
    ]:
        assert response.status_code == status and message in response.json()["detail"], response.text
    assert [post(client, max_side=side).status_code for side in (1, "9" * 400)] == [200, 200]


def test_an_upload_never_goes_to_disk(editor):
    with mock.patch.object(tempfile.SpooledTemporaryFile, "rollover", side_effect=AssertionError("on disk")):
        assert post(serve(editor), photo=PHOTO + bytes(3_000_000)).status_code == 200


def test_other_websites_are_refused(editor):
    client = serve(editor, allowed_hosts=("ccr.example",))
    for headers in (
        {"origin": "https://other.example"},
        {"origin": "http://localhost:3000"},
        {"origin": "null"},
        {"sec-fetch-site": "cross-site"},
        {"sec-fetch-site": "same-site"},
        {"host": "other.example", "origin": "http://other.example", "sec-fetch-site": "same-origin"},
    ):
        assert post(client, headers=headers).status_code == 403
        assert client.get("/domains", headers=headers).status_code == 403
    for headers in ({"origin": "http://localhost"}, {"host": "CCR.example:443"}, {"host": "[::1]:8000"}):
        assert post(client, headers=headers).status_code == 200
    page = client.get("/", headers={"sec-fetch-site": "cross-site", "sec-fetch-dest": "document"})
    assert page.status_code == 200 and "frame-ancestors 'none'" in page.headers["content-security-policy"]
    assert "access-control-allow-origin" not in page.headers


def test_a_full_queue_answers_503_while_health_still_answers(editor):
    entered, release, open_photo = threading.Event(), threading.Event(), editor.open

    def slow_open(*arguments, **options):
        entered.set()
        release.wait(30)
        return open_photo(*arguments, **options)

    with (
        serve(editor, workers=1, queue=0) as client,
        mock.patch.object(editor, "open", slow_open),
        ThreadPoolExecutor(1) as pool,
    ):
        waiting = pool.submit(post, client)
        assert entered.wait(30)
        refused, health = post(client), client.get("/health")
        release.set()
        assert (refused.status_code, refused.headers["retry-after"], health.status_code) == (503, "1", 200)
        assert waiting.result().status_code == post(client).status_code == 200


def test_the_cache_drops_the_oldest_and_the_idle(editor):
    client = serve(editor, cache_mb=2.5)
    ids = [post(client, photo=PHOTO + bytes(index)).headers["x-photo-id"] for index in range(4)]
    assert [post(client, photo=None, photo_id=one).status_code for one in ids] == [404, 404, 200, 200]
    with mock.patch("ccr_runtime.serve.cache.MAX_IDLE_S", 0):
        client.app.state.cache.trim()
    assert post(client, photo=None, photo_id=ids[-1]).status_code == 404


def test_16_clients_get_the_pictures_that_one_gets(editor):
    def ask(client, index):
        return post(client, photo=PHOTO + bytes(index % 3), recipe=recipe(seed=index)).content

    with serve(editor) as alone, serve(editor, workers=4) as busy, ThreadPoolExecutor(16) as pool:
        expected = [ask(alone, index) for index in range(16)]
        assert list(pool.map(ask, [busy] * 16, range(16))) == expected and len(set(expected)) == 16


def test_a_taken_port_is_a_short_error(tiny_bundle):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = command("ccr-serve", "--bundle", tiny_bundle, "--port", taken.getsockname()[1])
    assert result.code == 1 and "another --port" in result.err
