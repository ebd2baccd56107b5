"""Edit faces that are already on the GPU, as PyTorch tensors: python embed_torch.py [BUNDLE]"""

import sys

import numpy as np
import torch
from PIL import Image

from ccr_runtime import Editor, Forward
from ccr_runtime.photos.samples import ALIGNED_PORTRAIT

faces = torch.from_numpy(np.array(Image.open(ALIGNED_PORTRAIT)))[None].cuda()  # uint8 N,H,W,3
steps = [Forward("hair", "black"), Forward("glasses", "with")]

with Editor(*sys.argv[1:2]) as editor:
    # The result owns its memory, and as_tensor wraps it with no copy.
    edited = torch.as_tensor(editor.run(faces, steps), device="cuda")

    # In a loop, pass `out` and the stream: then nothing is allocated and only that stream is awaited.
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        mirrored = faces.flip(2)
        editor.run(mirrored, steps, out=mirrored, stream=side.cuda_stream)

Image.fromarray(torch.cat([faces, edited, mirrored], dim=2)[0].cpu().numpy()).save("edited.png")
print(f"wrote edited.png, with the {editor.backend} backend")
