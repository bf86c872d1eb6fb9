"""Serve an exported model with onnxruntime, Pillow and numpy: no torch and no mlic_fast.

    mlic-fast export runs/mine model.onnx
    python examples/serve_onnx.py model.onnx photo.jpg         # label files
    python examples/serve_onnx.py model.onnx --port 8000       # or answer over HTTP
    curl --data-binary @photo.jpg http://127.0.0.1:8000

The server is the standard library's, on this machine only. In production, put `Classifier` behind
the web framework that you use.
"""

import argparse
import io
import json
from collections.abc import Sequence
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

MAX_UPLOAD_BYTES = 64 << 20
IMAGE_ERRORS = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)


def open_image(source: str | IO[bytes], steps: dict[str, Any] | None = None) -> Image.Image:
    """Upright 8-bit RGB with transparent parts white, as training saw its images."""
    steps = steps or {}
    with Image.open(source) as stored:
        if min_side := steps.get("min_side"):  # a large JPEG is decoded at a reduced size
            stored.draft(None, (min_side, min_side))
        image = ImageOps.exif_transpose(stored)
    if image.mode.startswith(("I", "F")):  # convert() would clip deep images at 255
        pixels = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
        low, high = min(pixels.min(), 0), max(pixels.max(), 1 if image.mode == "F" else 65535)
        if isinstance(steps.get("levels"), list):
            low, high = steps["levels"]
        scaled = (pixels.clip(low, high) - low) * (255 / (high - low))
        image = Image.fromarray(np.rint(scaled).astype(np.uint8))
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")


class Classifier:
    def __init__(self, path: str) -> None:
        description = json.loads(Path(f"{path}.json").read_text(encoding="utf-8"))
        self.labels = description["labels"]
        self.thresholds = np.float32(description["thresholds"])
        self.preprocessing = description["preprocessing"]
        self.session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def preprocess(self, image: Image.Image) -> np.ndarray:
        """float32 [3, size, size]."""
        steps = self.preprocessing
        resample = Image.Resampling[steps["interpolation"].upper()]
        pixels = np.asarray(image.resize((steps["size"],) * 2, resample), dtype=np.float32) / 255
        return ((pixels - np.float32(steps["mean"])) / np.float32(steps["std"])).transpose(2, 0, 1)

    def probabilities(self, images: Sequence[Image.Image]) -> np.ndarray:
        """[len(images), len(labels)]."""
        batch = np.stack([self.preprocess(image) for image in images])
        return self.session.run(["probabilities"], {"images": batch})[0]

    def predict(self, image: Image.Image) -> dict[str, float]:
        """The labels above their thresholds, most probable first."""
        (row,) = self.probabilities([image])
        order = np.argsort(-row, kind="stable")
        return {self.labels[i]: float(row[i]) for i in order if row[i] > self.thresholds[i]}


def make_server(classifier: Classifier, port: int) -> ThreadingHTTPServer:
    """Answers a POST of an image file's bytes with its labels, as JSON."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            length = self.headers.get("Content-Length", "")
            if not length.isdecimal() or int(length) > MAX_UPLOAD_BYTES:
                self.answer(400, {"error": f"send an image of at most {MAX_UPLOAD_BYTES} bytes"})
                return
            try:
                image = open_image(
                    io.BytesIO(self.rfile.read(int(length))), classifier.preprocessing
                )
            except IMAGE_ERRORS:
                self.answer(400, {"error": "the body is not an image that can be read"})
            else:
                self.answer(200, {"labels": classifier.predict(image)})

        def answer(self, status: int, content: object) -> None:
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(content).encode() + b"\n")

    return ThreadingHTTPServer(("127.0.0.1", port), Handler)


def main() -> None:
    parser = argparse.ArgumentParser(description="Label images with an exported ONNX model.")
    parser.add_argument("model", help="the .onnx file, with its .onnx.json beside it")
    parser.add_argument("images", nargs="*", help="files to label; with none, serve over HTTP")
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()
    classifier = Classifier(arguments.model)
    for path in arguments.images:
        labels = classifier.predict(open_image(path, classifier.preprocessing))
        print(json.dumps({"image": path, "labels": labels}))
    if not arguments.images:
        with make_server(classifier, arguments.port) as server:
            print(f"POST an image to http://127.0.0.1:{server.server_port}", flush=True)
            server.serve_forever()


if __name__ == "__main__":
    main()
