"""Says what a photograph shows, with a trained ResNet-50 that is compiled from PyTorch.

Usage: python classify_image.py PHOTO. It needs torch, transformers and pillow.
"""

import argparse

import numpy as np
from PIL import Image, ImageOps
from transformers import AutoModelForImageClassification

import tensmith as ts

MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])  # of ImageNet's colours


def pixels_of(path: str) -> np.ndarray:
    """The middle of the picture, as the network saw its training images: [1, 3, 224, 224]."""
    image = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    square = ImageOps.crop(ImageOps.fit(image, (256, 256)), 16)
    return ((np.asarray(square, np.float32) / 255 - MEAN) / DEVIATION).transpose(2, 0, 1)[None]


def main() -> None:
    parser = argparse.ArgumentParser(description="Says what a photograph shows.")
    parser.add_argument("photo")
    pixels = pixels_of(parser.parse_args().photo)

    network = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    model = ts.compile(network, example_inputs={"pixel_values": pixels})

    scores = model(pixels)[0]
    chances = np.exp(scores - np.logaddexp.reduce(scores))
    for label in np.argsort(-chances)[:5]:
        print(f"{chances[label]:6.1%}  {network.config.id2label[label]}")
    print(model.benchmark({"pixel_values": pixels}))


if __name__ == "__main__":
    main()
