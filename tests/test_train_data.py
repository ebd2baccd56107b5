import numpy as np
import pytest
import torch
from PIL import Image

from ccr_runtime.photos.samples import PORTRAIT
from ccr_train.data.faces import Source, load_faces, read_domains, split
from ccr_train.data.regions import load_regions
from ccr_train.data.table import read_table
from ccr_train.pairs import paste, recolour, shade
from training_support import fit, write_faces


@pytest.fixture
def data(tmp_path):
    return write_faces(tmp_path / "faces", 12)


def load(data, specs=("hair", "bangs"), size=64, **source):
    table = read_table(data)
    return load_faces(table, read_domains(table, specs, {}), Source(data, **source), size, print)


def picture_of(faces, name):
    return faces.pixels[[picture.name for picture in faces.table.pictures].index(name)]


def test_every_fault_is_listed_before_training(data, tmp_path, tiny_checkpoint_path):
    (data / "0.png").unlink()
    (data / "4.png").write_bytes((data / "4.png").read_bytes()[:200])
    Image.new("RGB", (80, 64)).save(data / "8.png")
    options = ["--from", tiny_checkpoint_path, "--domain", "hair", "--dry-run"]
    result = fit(data, tmp_path / "run", *options, code=1)
    assert all(fault in result.out for fault in ("line 2: no picture '0.png'", "4.png is cut", "--align"))
    assert "3 files" in result.err
    assert "black 3, blond 3, brown 3" in fit(data, tmp_path / "run", *options, "--skip-bad").out


def test_an_empty_class_stops_the_run(data, tmp_path, tiny_checkpoint_path):
    result = fit(data, tmp_path / "run", "--from", tiny_checkpoint_path, "--domain", "smile", code=1)
    assert "smile=with has 0 usable faces" in result.err
    assert not (tmp_path / "run").exists()


def test_all_orientations_load_upright_and_a_changed_file_is_read_again(data):
    upright = np.array(picture_of(load(data), "3.png"))
    stored = [upright, upright[:, ::-1], upright[::-1, ::-1], upright[::-1]]
    stored += [
        upright.swapaxes(0, 1),
        np.rot90(upright),
        upright[::-1, ::-1].swapaxes(0, 1),
        np.rot90(upright, -1),
    ]
    for orientation, pixels in enumerate(stored, 1):
        exif = Image.Exif()
        exif[274] = orientation
        Image.fromarray(pixels).save(data / f"{orientation}.png", exif=exif)
    faces = load(data)
    assert all(np.array_equal(picture_of(faces, f"{index}.png"), upright) for index in range(1, 9))


def test_photos_are_aligned_on_request(tmp_path, tiny_bundle):
    photo = Image.open(PORTRAIT)
    for name, picture in [("a/level", photo), ("b/rolled", photo.rotate(20, Image.Resampling.BICUBIC))]:
        (tmp_path / name).parent.mkdir()
        picture.save(tmp_path / f"{name}.png")
    Image.new("RGB", (200, 100), "grey").save(tmp_path / "b" / "wall.png")
    faces = load(tmp_path, ["kind"], align_with=tiny_bundle, skip_bad=True)
    assert list(faces.usable) == [0, 1]
    assert np.abs(faces.pixels[0].astype(int) - faces.pixels[1]).mean() < 12


def test_held_out_faces_are_not_trained_on(tmp_path):
    faces = load(write_faces(tmp_path / "faces"))
    training, held_out = split(faces)
    assert sorted([*training, *held_out]) == list(range(48))
    assert all(len(faces.rows_of("hair", code, held_out)) for code in range(3))


def test_celebamask_layout(data, tmp_path):
    folder = tmp_path / "CelebAMask-HQ-mask-anno" / "0"
    folder.mkdir(parents=True)
    top, left = np.zeros((2, 128, 128, 3), np.uint8)
    top[:32], left[:, :64] = 255, 255
    for index in range(11):
        Image.fromarray(left).save(folder / f"{index:05d}_skin.png")
        if index:  # the first is bald, and the last has no annotation
            Image.fromarray(top).save(folder / f"{index:05d}_hair.png")
    faces = load(data)
    regions, usable = load_regions(faces, [], folder.parent, True, print)
    assert {faces.table.pictures[row].stem for row in usable} == set(map(str, range(11)))
    bald, hairy = regions["hair"].of(np.array([0, 1]))
    assert not bald.any() and hairy[:4].all() and not hairy[4:].any()
    (forehead,) = regions["bangs"].of(np.array([1]))
    assert forehead[5, 6] == 255 and forehead[5, 10] == 0 and forehead[12, 6] == 0


def test_composites_change_the_region_only():
    face, donor = torch.full((1, 3, 64, 64), -0.5), torch.full((1, 3, 64, 64), 0.3)
    mask = torch.zeros(1, 1, 16, 16)
    mask[..., 4:12, 4:12] = 1
    recoloured = recolour(face, mask, donor, mask)
    assert recoloured[0, 0, 32, 32] == pytest.approx(0.3, abs=0.02)
    donor[..., 28:36, 28:36] += 0.4
    pasted = paste(face, mask, donor)
    assert pasted[0, 0, 32, 32] == pytest.approx(-0.1, abs=0.02)  # the donor's mark, in the face's colour
    shaded = shade(face, mask, donor, torch.full_like(donor, 0.3))
    assert shaded[0, 0, 32, 32] < -0.6 and shaded[0, 0, 20, 20] == pytest.approx(-0.5, abs=0.01)
    assert recoloured[..., :8, :].equal(face[..., :8, :]) and pasted[..., :8, :].equal(face[..., :8, :])
