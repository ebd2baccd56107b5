"""Edit faces that are already on the GPU, as PyCUDA arrays: python embed_pycuda.py [BUNDLE]"""

import sys

import numpy as np
import pycuda.autoprimaryctx  # the context that CCR uses; pycuda.autoinit would make another
import pycuda.driver
from PIL import Image
from pycuda import gpuarray

from ccr_runtime import Editor, Forward
from ccr_runtime.photos.samples import ALIGNED_PORTRAIT

portrait = np.array(Image.open(ALIGNED_PORTRAIT))[None]  # uint8 N,H,W,3
stream = pycuda.driver.Stream()
faces = gpuarray.to_gpu_async(portrait, stream=stream)
edited = gpuarray.empty_like(faces)

with Editor(*sys.argv[1:2]) as editor:
    editor.run(
        faces, [Forward("hair", "black"), Forward("glasses", "with")], out=edited, stream=stream.handle
    )

Image.fromarray(np.hstack([portrait[0], edited.get()[0]])).save("edited.png")
print(f"wrote edited.png, with the {editor.backend} backend")
