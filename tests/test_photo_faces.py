"""Finding and aligning faces."""

import numpy as np
import onnx
import pytest
from PIL import Image

from ccr_export.detector import detector_files
from ccr_runtime import PhotoError
from ccr_runtime.backends.ort_cpu import onnxruntime
from ccr_runtime.photos import FaceFinder, read_rgb
from ccr_runtime.photos.alignment import similarity
from ccr_runtime.photos.detection import largest
from ccr_runtime.photos.reading import read_photo
from ccr_runtime.photos.samples import ALIGNED_PORTRAIT, PORTRAIT
from photo_support import PHOTOS, difference, pair, portrait
from support import SHARED, needs_shared


@pytest.fixture(scope="module")
def finder():
    return FaceFinder(detector_files())


def test_the_detectors_files_are_repeatable_valid_and_licensed():
    files = detector_files()
    assert files == detector_files()
    for content in files.values():
        model = onnx.load_from_string(content)
        onnx.checker.check_model(model, full_check=True)
        assert "MIT License" in {entry.key: entry.value for entry in model.metadata_props}["licence"]


@pytest.mark.parametrize("roll", range(0, 360, 30))
def test_a_face_at_any_roll_gives_the_same_crop(finder, roll):
    rolled = portrait().crop((64, 0, 384, 280)).rotate(roll, Image.Resampling.BICUBIC, True, fillcolor="grey")
    (face,) = finder.find(read_photo(rolled))
    (upright,) = finder.find(read_photo(PORTRAIT))
    assert abs(face.across / upright.across * np.exp(1j * np.radians(roll)) - 1) < 0.06


@pytest.mark.parametrize("scale", [0.4, 1, 5])
def test_the_crop_matches_the_template_at_any_size(finder, scale):
    crop = finder.align_largest(portrait().resize((round(512 * scale),) * 2), 256)
    assert difference(crop, read_rgb(ALIGNED_PORTRAIT)).mean() < 14


def test_faces_come_from_the_left_and_do_not_depend_on_how_far_the_search_goes(finder):
    photo = read_photo(pair())
    left, right = finder.find(photo)
    assert left.centre.real < right.centre.real and right.side > left.side
    assert np.array_equal(largest(finder.find(photo, small_too=False)).landmarks, right.landmarks)


def test_pictures_without_a_face_are_refused(finder):
    for image in (portrait().crop((0, 256, 512, 512)), Image.new("RGB", (1, 1)), Image.new("L", (3000, 2))):
        with pytest.raises(PhotoError, match="no face"):
            finder.find(read_photo(image))


@pytest.mark.parametrize("zoom", [1.9, 3, 7.5])
def test_a_view_does_not_alias_and_is_not_shifted(zoom):
    stripes = np.tile(np.array([0, 255], np.uint8), (1500, 750))
    matrix = similarity(300 + 200j, zoom * np.exp(0.2j))
    assert read_photo(stripes).view(matrix, (64, 64)).std() < 6
    ramp = np.tile((np.arange(1500) / 4).clip(0, 255).round().astype(np.uint8), (1500, 1))
    rising, falling = (read_photo(one).view(matrix, (64, 64)).mean() for one in (ramp, 255 - ramp))
    assert 4 * (rising + 255 - falling) / 2 == pytest.approx(matrix[0] @ (31.5, 31.5, 1), abs=0.1 * zoom)


@needs_shared
def test_real_photos_show_the_faces_they_have(finder):
    counts = {"group29": 29, "group3": 3}
    for path in [
        *PHOTOS.glob("faces/*"),
        PHOTOS / "derived/face_cut_by_edge.jpg",
        PHOTOS / "formats/hopper_45.png",
    ]:
        # The second Curie is in full profile, which the detector misses and the model could not edit.
        assert len(finder.find(read_photo(path))) == counts.get(path.stem.split("_")[0], 1), path.name
    for path in PHOTOS.glob("no_face/*"):
        with pytest.raises(PhotoError, match="no face"):
            finder.find(read_photo(path))


@needs_shared
def test_landmarks_agree_with_yunet_and_training_crops_stay_put(finder):
    yunet = onnxruntime.InferenceSession(SHARED / "detector/yunet_n_dynamic.onnx")
    errors, sides, corners = [], [], []
    for path in sorted((SHARED / "faces/test").rglob("*.jpg"))[:60]:
        photo = read_photo(path)
        pixels = photo.srgb()[..., ::-1].transpose(2, 0, 1)[None].astype(np.float32)
        face_class, is_object, points = yunet.run(
            ["cls_32", "obj_32", "kps_32"], {yunet.get_inputs()[0].name: pixels}
        )
        cell = (face_class * is_object).argmax()
        reference = (points[0, cell].reshape(5, 2) + np.array([cell % 8, cell // 8])) * 32
        face = largest(finder.find(photo, small_too=False))
        errors.append(np.linalg.norm(face.landmarks - reference, axis=1).mean())
        sides.append(face.side)
        corners.append(face.to_photo(256) @ (127.5, 127.5, 1))
    assert np.median(errors) < 5.5
    assert np.mean(sides) == pytest.approx(256, rel=0.02)
    assert np.mean(corners, axis=0) == pytest.approx((127.5, 127.5), abs=1.5)
