import io

import numpy as np
from PIL import Image, ImageOps

MEAN, SPREAD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def prepare(jpeg: bytes) -> np.ndarray:
    """The middle of a picture, as ResNet saw its training set: [3, 224, 224]."""
    picture = ImageOps.exif_transpose(Image.open(io.BytesIO(jpeg), formats=["JPEG"]))
    square = ImageOps.fit(picture.convert("RGB"), (256, 256)).crop((16, 16, 240, 240))
    return ((np.asarray(square, np.float32) / 255 - MEAN) / SPREAD).transpose(2, 0, 1)
