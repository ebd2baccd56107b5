"""How time and memory grow with the batch and with the path: python -m ccr_bench.scaling [BUNDLE]"""

import sys
from functools import partial

import numpy as np

from ccr_bench.latency.startup import peak_memory_mb
from ccr_bench.latency.timing import interleave, paths, wall_clock
from ccr_runtime import Editor

JOBS = ((1, 25), (1, 100), (1, 250), (3, 3), (50, 3), (500, 3))  # faces, steps


def main(bundle: str = "ccr-bundle") -> None:
    with Editor(bundle) as editor:
        print(editor.description)
        face = editor.bundle.read_arrays(editor.bundle.manifest.probe)["face"]
        steps = paths(editor)["3 edits reversed"]
        editor.run(np.repeat(face, 9, axis=0), steps)
        for count, length in JOBS:
            path = [steps[index % len(steps)] for index in range(length)]
            timer = wall_clock(partial(editor.run, np.repeat(face, count, axis=0), path))
            elapsed_ms = interleave({"run": timer}, seconds=1, least_rounds=1)["run"].p50_ms
            print(f"{count:4} faces, {length:3} steps: {elapsed_ms:8.0f} ms, peak {peak_memory_mb():.0f} MB")


if __name__ == "__main__":
    main(*sys.argv[1:2])
