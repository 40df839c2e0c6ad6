"""Image classifiers: ResNet (He et al., 2015) and MobileNetV2 (Sandler et al., 2018)."""

from collections.abc import Callable, Sequence

from tensmith import ops
from tensmith.frontends.zoo.layers import channels, conv_norm, dense
from tensmith.frontends.zoo.weights import Weights
from tensmith.graph import GraphBuilder, Value, named

CLASSES = 1000
BRANCH_GAIN = 0.3  # at full strength, every residual sum would double the variance
LINEAR_GAIN = 0.7  # where no ReLU follows
_IMAGE = ("batch", 3, "height", "width")
# Each stage's expansion, channels, blocks and stride.
_MOBILE_STAGES = (
    (1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1),
)  # fmt: skip

Block = Callable[[Weights, Value, int, int], Value]


def basic_block(weights: Weights, x: Value, width: int, stride: int) -> Value:
    x = ops.relu(conv_norm(weights, x, width, 3, stride))
    return conv_norm(weights, x, width, 3, gain=BRANCH_GAIN)


def bottleneck(weights: Weights, x: Value, width: int, stride: int) -> Value:
    x = ops.relu(conv_norm(weights, x, width, 1))
    x = ops.relu(conv_norm(weights, x, width, 3, stride))
    return conv_norm(weights, x, 4 * width, 1, gain=BRANCH_GAIN)


def resnet(block: Block, depths: Sequence[int], builder: GraphBuilder, weights: Weights) -> dict[str, Value]:
    with named("stem"):
        x = ops.relu(conv_norm(weights, builder.input("x", _IMAGE), 64, 7, 2))
        x = ops.pool("max", x, ops.Window.square(3, 2, 1))
    for stage, depth in enumerate(depths):
        for number in range(depth):
            with named(f"layer{stage + 1}.{number}"):
                stride = 2 if stage and not number else 1
                branch = block(weights, x, 64 << stage, stride)
                if channels(branch) != channels(x):
                    x = conv_norm(weights, x, channels(branch), 1, stride, gain=LINEAR_GAIN)
                x = ops.relu(ops.add(branch, x))
    return _classify(weights, x)


def mobilenet_v2(builder: GraphBuilder, weights: Weights) -> dict[str, Value]:
    with named("stem"):
        x = _relu6(conv_norm(weights, builder.input("x", _IMAGE), 32, 3, 2))
    for stage, (expansion, width, depth, stride) in enumerate(_MOBILE_STAGES):
        for number in range(depth):
            with named(f"blocks.{stage}.{number}"):
                wide = expansion * channels(x)
                y = _relu6(conv_norm(weights, x, wide, 1)) if expansion > 1 else x
                y = _relu6(conv_norm(weights, y, wide, 3, 1 if number else stride, groups=wide))
                y = conv_norm(weights, y, width, 1, gain=BRANCH_GAIN if number else LINEAR_GAIN)
                x = ops.add(y, x) if number else y
    with named("head"):
        x = _relu6(conv_norm(weights, x, 1280, 1))
    return _classify(weights, x)


def _relu6(x: Value) -> Value:
    return ops.clip(x, 0, 6)


def _classify(weights: Weights, x: Value) -> dict[str, Value]:
    with named("classifier"):
        return {"logits": dense(weights, ops.mean(x, [2, 3], keepdims=False), CLASSES)}
