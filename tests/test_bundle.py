"""Bundles from others: damaged, cut, foreign or hostile."""

import copy
import hashlib
import io
import json
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ccr_runtime import BackendError, BundleError, Editor
from ccr_runtime.manifest import format_manifest, parse_manifest

quick = settings(max_examples=150, derandomize=True, deadline=None)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def document(tiny_bundle):
    return json.loads((tiny_bundle / "manifest.json").read_bytes())


@pytest.fixture
def folder(tiny_bundle, tmp_path):
    return shutil.copytree(tiny_bundle, tmp_path / "bundle")


@quick
@given(data=st.data())
def test_a_changed_manifest_parses_whole_or_is_refused_in_one_line(document, data):
    changed = parent = copy.deepcopy(document)
    while True:
        key = data.draw(st.sampled_from(list(parent) if isinstance(parent, dict) else range(len(parent))))
        if not isinstance(parent[key], dict | list) or not parent[key] or data.draw(st.integers(0, 3)) == 0:
            break
        parent = parent[key]
    if data.draw(st.booleans()):
        del parent[key]
    else:
        parent[key] = data.draw(json_values)
    try:
        manifest = parse_manifest(json.dumps(changed).encode(), "manifest")
    except BundleError as error:
        assert "\n" not in str(error)
    else:
        assert parse_manifest(format_manifest(manifest), "manifest") == manifest
        assert len(manifest.engines) == 2 + 3 * len(manifest.order)


@quick
@given(
    parts=st.lists(st.sampled_from(["..", ".", "", "a", "C:", "\\", "~", "b.onnx", "\n", "\0"]), max_size=4)
)
def test_no_accepted_path_leaves_the_folder(document, tiny_bundle, parts):
    changed = copy.deepcopy(document)
    path = changed["probe"]["path"] = "/".join(parts)
    try:
        parse_manifest(json.dumps(changed).encode(), "manifest")
    except BundleError:
        assert not parts or not set(parts) <= {"a", "b.onnx"}
    else:
        assert tiny_bundle.resolve() in (tiny_bundle / path).resolve().parents


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda text: text[:500], "damaged"),
        (lambda text: "", "damaged"),
        (lambda text: '{"name": "a web app"}', "not the manifest of a CCR bundle"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "upgrade CCR"),
        (lambda text: text.replace('"size": 64', '"size": 128'), "do not fit"),
        (lambda text: text.replace('"hair"', '"../hair"'), "letters, digits"),
    ],
)
def test_bad_manifests(folder, content, cause):
    manifest = folder / "manifest.json"
    manifest.write_text(content(manifest.read_text()))
    with pytest.raises(BundleError, match=cause):
        Editor(folder)


def test_a_manifest_saved_by_a_windows_editor_still_opens(folder):
    manifest = folder / "manifest.json"
    manifest.write_text(manifest.read_text(), encoding="utf-8-sig", newline="\r\n")
    with Editor(folder) as editor:
        assert editor.size == 64


@pytest.mark.parametrize("pattern", ["E.*", "hair.BM.*", "cpu/G.*", "probes/bangs.*"])
def test_cut_and_missing_files_are_named(folder, pattern):
    paths = list(folder.glob(pattern))
    for path in paths:
        path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(BundleError, match=rf"{pattern[:-1]}.* is damaged"):
        Editor(folder, "onnxruntime-cpu")
    for path in paths:
        path.unlink()
    with pytest.raises(BundleError, match=rf"{pattern[:-1]}.* is missing"):
        Editor(folder, "onnxruntime-cpu")


def test_a_link_out_of_the_bundle_is_refused(folder, tmp_path):
    (encoder,) = folder.glob("E.*")
    encoder.symlink_to(encoder.rename(tmp_path / "outside"))
    with pytest.raises(BundleError, match="outside the bundle"):
        Editor(folder)


def test_no_bundle(tmp_path):
    with pytest.raises(BundleError, match="make one with ccr-export"):
        Editor(tmp_path / "absent")


def test_the_probe_catches_engines_that_disagree_with_the_checkpoint(folder, document):
    changed = copy.deepcopy(document)
    changed["domains"]["bangs"]["probe"] = changed["domains"]["glasses"]["probe"]
    (folder / "manifest.json").write_text(json.dumps(changed))
    with pytest.raises(BackendError, match=r"bangs.* failed the bundle's probe"):
        Editor(folder)


def test_a_probe_that_holds_a_pickle_is_not_loaded(folder, document):
    buffer = io.BytesIO()
    np.savez(buffer, face=np.array([print], dtype=object))
    (folder / "pickled.npz").write_bytes(buffer.getvalue())
    probe = {"path": "pickled.npz", "sha256": hashlib.sha256(buffer.getvalue()).hexdigest()}
    (folder / "manifest.json").write_text(json.dumps(document | {"probe": probe}))
    with pytest.raises(BackendError, match="allow_pickle"):
        Editor(folder)


def test_a_stale_build_is_never_run(folder, document):
    changed = copy.deepcopy(document)
    for build in changed["builds"]:
        build["source_sha256"] = "0" * 64
    (folder / "manifest.json").write_text(json.dumps(changed))
    with pytest.raises(BundleError, match="ccr-export --from-onnx"):
        Editor(folder, "onnxruntime-cpu")
