"""Small networks of the kinds that torchvision and timm lack, for `make_models.py`."""

import torch
from torch import nn
from torchvision.models import mobilenet_v2


def block(inputs, outputs, size=3, stride=1, activation=nn.SiLU, groups=1):
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation())


def super_resolution():
    """Convolutions at the input's size, and then a pixel shuffle."""
    layers = [block(a, b, size, 1, nn.ReLU) for a, b, size in ((3, 64, 5), (64, 32, 3))]
    return nn.Sequential(*layers, nn.Conv2d(32, 27, 3, padding=1), nn.PixelShuffle(3))


class UNet(nn.Module):
    def __init__(self, widths=(16, 32, 64, 128), classes=4):
        super().__init__()

        def twice(a, b):
            return nn.Sequential(block(a, b, activation=nn.ReLU), block(b, b, activation=nn.ReLU))

        self.down = nn.ModuleList(map(twice, (3, *widths), widths))
        rising = widths[-2::-1]
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, 2) for n in rising)
        self.merge = nn.ModuleList(twice(2 * n, n) for n in rising)
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, x):
        skips = []
        for layer in self.down[:-1]:
            skips.append(layer(x))
            x = nn.functional.max_pool2d(skips[-1], 2)
        x = self.down[-1](x)
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([skips.pop(), up(x)], 1))
        return self.head(x).softmax(1)


class CrossStage(nn.Module):
    """Half of the channels pass through residual blocks, and every stage is kept."""

    def __init__(self, inputs, outputs, depth=1):
        super().__init__()
        half = outputs // 2
        self.first, self.last = block(inputs, outputs, 1), block((2 + depth) * half, outputs, 1)
        self.blocks = nn.ModuleList(
            nn.Sequential(block(half, half), block(half, half)) for _ in range(depth)
        )

    def forward(self, x):
        parts = list(self.first(x).chunk(2, 1))
        for layer in self.blocks:
            parts.append(parts[-1] + layer(parts[-1]))
        return self.last(torch.cat(parts, 1))


class Yolo(nn.Module):
    """A detector in the manner of YOLOv8, with its boxes decoded inside the graph."""

    BINS = 16

    def __init__(self, classes=80):
        super().__init__()
        self.stem = nn.Sequential(block(3, 16, 3, 2), block(16, 32, 3, 2), CrossStage(32, 32))
        self.stages = nn.ModuleList(
            nn.Sequential(block(n // 2, n, 3, 2), CrossStage(n, n, depth))
            for n, depth in ((64, 2), (128, 2), (256, 1))
        )
        self.narrow, self.pooled = block(256, 128, 1), block(512, 256, 1)
        self.neck = nn.ModuleList([CrossStage(384, 128), CrossStage(192, 64)])
        self.heads = nn.ModuleList(
            nn.Sequential(block(n, 64), nn.Conv2d(64, 4 * self.BINS + classes, 1))
            for n in (256, 128, 64)
        )
        self.expectation = nn.Conv2d(self.BINS, 1, 1, bias=False)

    def forward(self, x):
        x = self.stem(x)
        skips = [x := stage(x) for stage in self.stages]
        pyramid = [self.narrow(skips.pop())]
        for _ in range(3):
            pyramid.append(nn.functional.max_pool2d(pyramid[-1], 5, 1, 2))
        levels = [self.pooled(torch.cat(pyramid, 1))]
        for layer in self.neck:
            doubled = nn.functional.interpolate(levels[-1], scale_factor=2.0)
            levels.append(layer(torch.cat([doubled, skips.pop()], 1)))
        found = torch.cat([h(x).flatten(2) for h, x in zip(self.heads, levels, strict=True)], 2)
        count = int(found.shape[2])
        bins, scores = found.split([4 * self.BINS, int(found.shape[1]) - 4 * self.BINS], 1)
        bins = bins.reshape(-1, 4, self.BINS, count).transpose(1, 2).softmax(1)
        before, after = self.expectation(bins).reshape(-1, 4, count).chunk(2, 1)
        anchors = torch.linspace(0, 1, count).expand(1, 2, count)
        low, high = anchors - before, anchors + after
        return torch.cat([(low + high) / 2, high - low, scores.sigmoid()], 1)


class Ssd(nn.Module):
    """Boxes and class scores from three levels of MobileNetV2."""

    def __init__(self, anchors=6, classes=21):
        super().__init__()
        features = mobilenet_v2().features
        self.levels = nn.ModuleList([features[:14], features[14:], block(1280, 256, 1, 2)])
        self.sizes = (4, classes)
        self.heads = nn.ModuleList(
            nn.ModuleList(
                nn.Sequential(block(n, n, 3, 1, nn.ReLU6, n), nn.Conv2d(n, anchors * size, 1))
                for n in (96, 1280, 256)
            )
            for size in self.sizes
        )

    def forward(self, x):
        levels = [x := level(x) for level in self.levels]

        def predict(heads, size):
            maps = (head(x).permute(0, 2, 3, 1) for head, x in zip(heads, levels, strict=True))
            return torch.cat([found.reshape(x.shape[0], -1, size) for found in maps], 1)

        boxes, scores = map(predict, self.heads, self.sizes)
        return torch.cat([boxes[..., :2] * 0.1, (boxes[..., 2:] * 0.2).exp()], 2), scores.softmax(2)
