import json

import pytest
from PIL import Image

from ccr_bench.latency import startup
from ccr_bench.latency.timing import interleave, summarise
from support import command


def test_contenders_take_turns():
    order = []
    timers = {name: lambda name=name: order.append(name) or float(len(order)) for name in "ab"}
    assert interleave(timers, 0, 3)["b"].p50_ms == 4
    assert order == list("ababab")


def test_percentiles_are_nearest_rank():
    summary = summarise([float(value) for value in range(200, 0, -1)])
    assert (summary.runs, summary.p50_ms, summary.p90_ms, summary.p99_ms) == (200, 100.5, 180, 198)


def test_the_command_times_everything_on_the_same_pictures(
    tiny_bundle, tiny_checkpoint_path, tmp_path, monkeypatch
):
    monkeypatch.setattr("ccr_bench.latency.timing._MOST_ROUNDS", 3)
    measured = startup.measure(str(tiny_bundle), "onnxruntime-cpu", {})
    monkeypatch.setattr(startup, "measure", lambda *_: measured)  # once is enough: it idles for seconds
    outputs = ["--json", tmp_path / "out.json", "--plot", tmp_path / "out.png"]
    options = ["--bundle", tiny_bundle, "--checkpoint", tiny_checkpoint_path, "--batch", 1, "--batch", 3]
    result = command("ccr-bench", "latency", *options, *outputs)
    assert result.code == 0, result.err
    found = json.loads((tmp_path / "out.json").read_text())
    assert {(row["subject"], row["batch"]) for row in found["paths"]} == {
        (path, batch) for path in ("1 edit", "3 edits", "3 edits reversed") for batch in (1, 3)
    }
    rows = [
        row
        for row in found["paths"]
        if (row["subject"], row["batch"], row["on_gpu"]) == ("3 edits reversed", 1, False)
    ]
    assert {"PyTorch eager", "one graph, ONNX Runtime"} < {row["contender"] for row in rows}
    assert all(row["agreement_db"] >= 40 for row in found["paths"])
    assert max(row["speedup"] for row in rows if not row["is_ours"]) == 1
    assert len({row["subject"] for row in found["engines"]}) == 11
    assert measured["start_to_first_edit_ms"] > measured["import_ms"] + measured["load_ms"]
    assert found["machine"]["processor"] in result.out
    assert Image.open(tmp_path / "out.png").width > 500


def test_other_weights_are_not_passed_off_as_a_baseline(tiny_bundle):
    from ccr_bench.latency.pytorch import matching_model
    from ccr_runtime import BundleError
    from ccr_runtime.bundle import read_manifest

    with pytest.raises(BundleError, match="--checkpoint"):
        matching_model(None, read_manifest(tiny_bundle))


@pytest.mark.parametrize("options", [["--plot", "plot.docx"], ["--json", "absent/out.json"], ["--batch", 0]])
def test_wrong_calls_fail_before_the_work(tiny_bundle, options):
    result = command("ccr-bench", "latency", "--bundle", tiny_bundle, *options)
    assert (result.code, result.out, result.err.count("\n")) == (2, "", 1)
