"""ResNet18 in eager PyTorch on one thread. Usage: creatives_torch.py WEIGHTS IMAGE_DIRECTORY OUTPUT.npy

Prints the seconds taken to embed the directory's JPEGs. OUTPUT receives the features of the first eight
images, resized without cropping, as a reference for Bidwright's. The network and the standard transform (resize
to 256, center crop to 224, normalize) are reimplemented, because torchvision needs a CUDA build of several GB.
"""

import sys
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor, nn

BATCH_SIZE = 8  # the fastest of 1, 8 and 32
IMAGENET_MEAN = torch.tensor([0.485, 0.456, 0.406])[:, None, None]
IMAGENET_STD = torch.tensor([0.229, 0.224, 0.225])[:, None, None]


class BasicBlock(nn.Module):
    """ResNet's two-convolution residual block."""

    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__()
        stride = channels // in_channels
        self.conv1 = nn.Conv2d(in_channels, channels, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(channels, channels, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(channels), nn.BatchNorm2d(channels)
        shortcut = [nn.Conv2d(in_channels, channels, 1, stride, bias=False), nn.BatchNorm2d(channels)]
        self.downsample = nn.Sequential(*shortcut if stride > 1 else [])

    def forward(self, x: Tensor) -> Tensor:
        return self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_())).add_(self.downsample(x)).relu_()


def load_resnet18(weights_path: str) -> nn.Module:
    model = nn.Sequential()
    model.conv1, model.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
    model.relu, model.maxpool = nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    for layer, channels in enumerate((64, 128, 256, 512), 1):
        blocks = BasicBlock(max(channels // 2, 64), channels), BasicBlock(channels, channels)
        model.add_module(f"layer{layer}", nn.Sequential(*blocks))
    model.pool, model.flatten = nn.AdaptiveAvgPool2d(1), nn.Flatten()
    weights = load_file(weights_path)
    model.load_state_dict({name: tensor for name, tensor in weights.items() if "fc" not in name})
    return model.eval()


def to_tensor(image: Image.Image) -> Tensor:
    pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous().float()
    return (pixels / 255 - IMAGENET_MEAN) / IMAGENET_STD


def load_center_crop(path: Path) -> Tensor:
    image = Image.open(path).convert("RGB")
    width, height = (side * 256 // min(image.size) for side in image.size)
    left, top = round((width - 224) / 2), round((height - 224) / 2)
    image = image.resize((width, height), Image.Resampling.BILINEAR)
    return to_tensor(image.crop((left, top, left + 224, top + 224)))


@torch.inference_mode()
def main(weights_path: str, image_directory: str, output_path: str) -> None:
    torch.set_num_threads(1)
    model, paths = load_resnet18(weights_path), sorted(Path(image_directory).glob("*.jpg"))
    resized = [Image.open(path).resize((224, 224), Image.Resampling.BILINEAR) for path in paths[:8]]
    np.save(output_path, model(torch.stack(list(map(to_tensor, resized)))).numpy())  # also the warm-up
    start_time = time.perf_counter()
    for start in range(0, len(paths), BATCH_SIZE):
        model(torch.stack([load_center_crop(path) for path in paths[start : start + BATCH_SIZE]]))
    print(time.perf_counter() - start_time)


if __name__ == "__main__":
    main(*sys.argv[1:])
