"""Make quantized ONNX models of well-known architectures, for `models.py` to race.

    python benchmarks/make_models.py FOLDER PHOTOS resnet50_qdq squeezenet_qoperator
    python benchmarks/make_models.py FOLDER PHOTOS

Each is exported by PyTorch with a free batch axis and quantized by ONNX Runtime. ResNet-50 has
its published weights; the others have random ones, which take the same time to run.
This needs torch, torchvision, timm and onnxruntime.
"""

import argparse
import tempfile
from pathlib import Path

import architectures
import numpy as np
import timm
import torch
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from PIL import Image
from torchvision import models

#: Each architecture, with the side of its input.
NETWORKS = {
    "resnet50": (lambda: timm.create_model("resnet50.a1_in1k", pretrained=True), 224),
    "squeezenet": (models.squeezenet1_1, 224),
    "googlenet": (lambda: models.googlenet(aux_logits=False, init_weights=True), 224),
    "inception3": (lambda: models.inception_v3(aux_logits=False, init_weights=True), 299),
    "densenet121": (models.densenet121, 224),
    "efficientnet_b0": (models.efficientnet_b0, 224),
    "regnet_y_400mf": (models.regnet_y_400mf, 224),
    "resnext26": (lambda: timm.create_model("resnext26ts"), 224),
    "shufflenet": (models.shufflenet_v2_x1_0, 224),
    "mobilenet_v2": (models.mobilenet_v2, 224),
    "convnext_atto": (lambda: timm.create_model("convnext_atto"), 224),
    "vit_tiny": (lambda: timm.create_model("vit_tiny_patch16_224"), 224),
    "unet": (architectures.UNet, 128),
    "yolo": (architectures.Yolo, 320),
    "ssd": (architectures.Ssd, 320),
    "superresolution": (architectures.super_resolution, 128),
}
#: The options of `quantize_static`; None stands for dynamic quantization.
RECIPES = {
    "qdq": {"activation_type": QuantType.QUInt8, "per_channel": True},
    "qdqs8": {"activation_type": QuantType.QInt8, "per_channel": False},
    "qoperator": {"activation_type": QuantType.QUInt8, "quant_format": QuantFormat.QOperator},
    "qoperatoru8": {
        "activation_type": QuantType.QUInt8,
        "weight_type": QuantType.QUInt8,
        "quant_format": QuantFormat.QOperator,
    },
    "dynamic": None,
}
USUAL = """
    resnet50_qdq squeezenet_qoperator squeezenet_qdq googlenet_qoperatoru8 inception3_qdq
    densenet121_qdq densenet121_qoperator efficientnet_b0_qdq efficientnet_b0_qoperator
    regnet_y_400mf_qdqs8 resnext26_qdq shufflenet_qdq mobilenet_v2_dynamic convnext_atto_qdq
    vit_tiny_qdq vit_tiny_dynamic unet_qdq unet_qoperator yolo_qdq yolo_qoperator ssd_qdqs8
    superresolution_qdq
""".split()  # noqa: SIM905


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, images):
        self.feeds = ({"input": image[None]} for image in images)

    def get_next(self):
        return next(self.feeds, None)


def read_photos(folder, side):
    """NCHW floats, normalised as for ImageNet."""
    paths = [path for path in sorted(folder.iterdir()) if path.suffix in (".jpg", ".png", ".bmp")]
    pixels = np.array([Image.open(path).convert("RGB").resize((side, side)) for path in paths])
    normalised = (pixels / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    return np.ascontiguousarray(normalised.transpose(0, 3, 1, 2), np.float32)


def settle(network, images):
    """Give random weights the statistics that training would: else the signal dies out."""
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = None
            torch.nn.init.uniform_(layer.weight, 0.5, 1)
            torch.nn.init.normal_(layer.bias, 0, 0.2)
    network.train()(images)


@torch.no_grad()
def make(name, folder, photos):
    architecture, _, recipe = name.rpartition("_")
    create, side = NETWORKS[architecture]
    torch.manual_seed(0)
    network, images = create(), read_photos(photos, side)
    if architecture != "resnet50":
        settle(network, torch.from_numpy(images))
    with tempfile.TemporaryDirectory() as scratch:
        real, path = Path(scratch, "float.onnx"), folder / f"{name}.onnx"
        torch.onnx.export(
            network.eval(),
            (torch.from_numpy(images[:1]),),
            real,
            input_names=["input"],
            dynamic_axes={"input": {0: "batch"}},
            opset_version=17,
            dynamo=False,
        )
        quantization.quant_pre_process(real, real, skip_symbolic_shape=True)
        if RECIPES[recipe] is None:
            quantization.quantize_dynamic(real, path)
        else:
            quantization.quantize_static(real, path, Calibration(images), **RECIPES[recipe])
    print(path, flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="where to write the models")
    parser.add_argument("photos", type=Path, help="a folder of photos to calibrate on")
    parser.add_argument("names", nargs="*", default=USUAL, help="each as ARCHITECTURE_RECIPE")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for name in options.names:
        make(name, options.folder, options.photos)


if __name__ == "__main__":
    main()
