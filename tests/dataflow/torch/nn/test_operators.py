"""Each operator's values and gradients against PyTorch's."""

from functools import partial
from importlib import import_module

import pytest
import torch
import torch.nn.functional as F

import dataflow as df
from tests.dataflow.torch.converting import converted
from tests.dataflow.torch.nn.checking import check_layer, drawn, whole

SIGNALS, IMAGES, VOLUMES = (2, 4, 9), (2, 4, 7, 6), (2, 4, 5, 4, 6)
LABELS = torch.tensor([1, 3, -100, 0, 3])
WORDS = torch.tensor([[1, 0, 4, 4], [2, 1, 0, 5]])
BAGGED, OFFSETS = WORDS.flatten(), torch.tensor([0, 3, 3, 7])
SAMPLES = torch.rand(2, 4, 3, generator=torch.Generator().manual_seed(0))
MASK = torch.tensor([[1, 0, 1, 1, 0, 1], [0, 0, 0, 0, 0, 0], [1, 1, 0, 0, 1, 0]]).bool()
HEADS = (2, 4, 3, 5), (2, 4, 6, 5), (2, 4, 6, 5)
attend = F.scaled_dot_product_attention


def batch_norm(x, *affine, training):
    mean, variance = torch.full((4,), 0.5), torch.full((4,), 2.0)
    return F.batch_norm(x, mean, variance, *affine, training=training, momentum=0.3), mean, variance


def on_the_border(x, padding_mode):
    grid = F.affine_grid(torch.eye(2, 3).expand(2, 2, 3) + 0 * x.sum(), [2, 4, 3, 3], True)
    return F.grid_sample(x[..., :2, :2], grid, padding_mode=padding_mode, align_corners=True)


def ctc(scores, targets, **options):
    lengths = torch.tensor([7, 5, 2, 6]), torch.tensor([3, 0, 2, 1])
    return F.ctc_loss(scores, targets, *lengths, zero_infinity=True, **options)


def pad(*amounts, mode):
    return partial(F.pad, pad=amounts, mode=mode)


def resize(**options):
    return partial(F.interpolate, **options)


def bag(**options):
    return lambda table, *weights: F.embedding_bag(
        BAGGED, table, OFFSETS, per_sample_weights=next(iter(weights), None), **options
    )


CASES = {
    "conv1d": (partial(F.conv1d, stride=2, padding=2, dilation=2), SIGNALS, (6, 4, 3), (6,)),
    "conv2d grouped": (
        partial(F.conv2d, stride=(2, 1), padding=(1, 0), groups=2),
        IMAGES,
        (6, 2, 3, 2),
        (6,),
    ),
    "conv2d depthwise": (partial(F.conv2d, padding="same", groups=4), IMAGES, (8, 1, 3, 3)),
    "conv2d of one image": (F.conv2d, IMAGES[1:], (3, 4, 1, 1), (3,)),
    "conv3d": (
        partial(F.conv3d, stride=(2, 1, 2), padding=1, groups=2),
        VOLUMES,
        (2, 2, 3, 2, 3),
        (2,),
    ),
    "transposed conv1d": (
        partial(F.conv_transpose1d, stride=3, output_padding=2),
        SIGNALS,
        (4, 3, 2),
        (3,),
    ),
    "transposed conv2d": (
        partial(F.conv_transpose2d, stride=2, padding=1, output_padding=1, groups=2),
        IMAGES,
        (4, 3, 3, 3),
        (6,),
    ),
    "transposed conv3d": (
        partial(F.conv_transpose3d, stride=2, padding=(1, 0, 1), dilation=(1, 2, 1)),
        VOLUMES,
        (4, 2, 2, 2, 3),
    ),
    "conv_tbc": (lambda *x: torch.conv_tbc(*x, 1), (9, 2, 4), (3, 4, 5), (5,)),
    "unfold": (
        partial(F.unfold, kernel_size=(2, 3), dilation=(2, 1), padding=1, stride=(1, 2)),
        IMAGES,
    ),
    "fold": (partial(F.fold, output_size=(4, 5), kernel_size=2, padding=(0, 1)), (2, 12, 18)),
    "max_pool1d": (partial(F.max_pool1d, kernel_size=3, stride=2, return_indices=True), SIGNALS),
    "max_pool2d": (
        partial(
            F.max_pool2d, kernel_size=3, stride=2, padding=1, ceil_mode=True, return_indices=True
        ),
        IMAGES,
    ),
    "max_pool2d with ties": (
        lambda x: F.max_pool2d(x.relu(), 2, 1, dilation=2, return_indices=True),
        IMAGES[1:],
    ),
    "max_pool3d": (
        partial(
            F.max_pool3d, kernel_size=(3, 2, 2), padding=1, ceil_mode=True, return_indices=True
        ),
        VOLUMES,
    ),
    "max_unpool2d": (lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2), IMAGES),
    "avg_pool1d": (
        partial(F.avg_pool1d, kernel_size=4, padding=1, count_include_pad=False),
        SIGNALS,
    ),
    "avg_pool2d": (
        partial(F.avg_pool2d, kernel_size=3, stride=2, padding=1, ceil_mode=True),
        IMAGES,
    ),
    "avg_pool3d": (
        partial(F.avg_pool3d, kernel_size=2, ceil_mode=True, divisor_override=3),
        VOLUMES,
    ),
    "adaptive_avg_pool1d": (partial(F.adaptive_avg_pool1d, output_size=3), SIGNALS),
    "adaptive_avg_pool2d": (partial(F.adaptive_avg_pool2d, output_size=(3, 11)), IMAGES),
    "adaptive_avg_pool3d": (partial(F.adaptive_avg_pool3d, output_size=(2, 1, 4)), VOLUMES),
    "adaptive_max_pool2d": (lambda x: F.adaptive_max_pool2d(x.relu(), (3, 4), True), IMAGES),
    "adaptive_max_pool3d": (lambda x: F.adaptive_max_pool3d(x, (2, 1, 4), True), VOLUMES[1:]),
    "fractional_max_pool2d": (
        lambda x: F.fractional_max_pool2d(x, 2, (4, 3), None, True, SAMPLES[..., :2].clone()),
        IMAGES,
    ),
    "fractional_max_pool3d": (
        lambda x: F.fractional_max_pool3d(x, 2, (3, 1, 4), None, True, SAMPLES),
        VOLUMES,
    ),
    "layer_norm": (lambda x, *affine: F.layer_norm(x, (7, 6), *affine), IMAGES, (7, 6), (7, 6)),
    "layer_norm of a vector": (lambda x, weight: F.layer_norm(x, (5,), weight), (5,), (5,)),
    "batch_norm in training": (partial(batch_norm, training=True), IMAGES, (4,), (4,)),
    "batch_norm frozen": (partial(batch_norm, training=False), (3, 4), (4,), (4,)),
    "batch_norm untracked": (lambda x: F.batch_norm(x, None, None, training=True), SIGNALS),
    "group_norm": (lambda x, *affine: F.group_norm(x, 2, *affine), IMAGES, (4,), (4,)),
    "group_norm of rows": (lambda x: F.group_norm(x, 2), (3, 8)),
    "instance_norm": (
        lambda x, *affine: F.instance_norm(x, None, None, *affine),
        IMAGES,
        (4,),
        (4,),
    ),
    "rms_norm": (lambda x, weight: F.rms_norm(x, (9,), weight), SIGNALS, (9,)),
    "softmax": (
        lambda x, y: (x.softmax(1), x.log_softmax(-1), y.softmax(0), y.log_softmax(-1)),
        SIGNALS,
        (),
    ),
    "activations": (
        lambda x: (F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), F.threshold(x, 0.5, 2)),
        SIGNALS,
    ),
    "relu of NaN": (F.relu, torch.tensor([-1, 0, 2, torch.nan])),
    "cross_entropy": (F.cross_entropy, (5, 4), LABELS),
    "cross_entropy weighted": (
        partial(F.cross_entropy, weight=torch.arange(4.0), label_smoothing=0.1),
        (5, 4),
        LABELS,
    ),
    "cross_entropy of pixels": (
        partial(F.cross_entropy, ignore_index=0, reduction="none"),
        (2, 6, 2, 2),
        WORDS.view(2, 2, 2),
    ),
    "cross_entropy of one row": (partial(F.cross_entropy, reduction="sum"), (4,), LABELS[1]),
    "cross_entropy with all ignored": (F.cross_entropy, (1, 4), LABELS[2:3]),
    "cross_entropy with a masked class": (
        lambda x, y: F.cross_entropy(x.masked_fill(torch.arange(4) == 2, -torch.inf), y),
        (5, 4),
        LABELS,
    ),
    "ctc_loss": (ctc, (7, 4, 5), torch.tensor([[1, 1, 2], [0, 0, 0], [3, 3, 0], [4, 0, 0]])),
    "ctc_loss of joined targets": (
        partial(ctc, blank=4, reduction="none"),
        (7, 4, 5),
        torch.tensor([1, 1, 2, 3, 0, 2]),
    ),
    "embedding": (lambda table: F.embedding(WORDS, table, padding_idx=1), (6, 3)),
    "embedding by frequency": (
        lambda table: F.embedding(WORDS.int(), table, scale_grad_by_freq=True),
        (6, 3),
    ),
    "embedding with a limit": (lambda table: F.embedding(WORDS, table * 1, max_norm=1.0), (6, 3)),
    "bag's sum": (bag(mode="sum", padding_idx=4), (6, 3), (8,)),
    "bag's mean": (bag(mode="mean", padding_idx=0), (6, 3)),
    "bag's maximum": (bag(mode="max", padding_idx=5), (6, 3)),
    "bags of rows": (lambda table: F.embedding_bag(WORDS, table), (6, 3)),
    "nearest twice": (resize(scale_factor=2), IMAGES),
    "nearest": (resize(size=(3, 9, 4)), VOLUMES),
    "nearest-exact": (resize(scale_factor=1.7, mode="nearest-exact"), SIGNALS),
    "linear": (resize(size=4, mode="linear", align_corners=True), SIGNALS),
    "bilinear": (resize(scale_factor=(1.6, 0.7), mode="bilinear"), IMAGES),
    "trilinear": (resize(size=(1, 7, 6), mode="trilinear", align_corners=True), VOLUMES),
    "bicubic": (resize(size=(10, 4), mode="bicubic"), IMAGES),
    "bilinear antialiased": (resize(size=(2, 9), mode="bilinear", antialias=True), IMAGES),
    "bicubic antialiased": (
        resize(size=(3, 4), mode="bicubic", antialias=True, align_corners=True),
        IMAGES,
    ),
    "area": (resize(size=(3, 4), mode="area"), IMAGES),
    "pixel_shuffle": (lambda x: F.pixel_unshuffle(F.pixel_shuffle(x, 2).cumsum(2), 2), IMAGES),
    "reflect": (pad(2, 3, -1, 4, mode="reflect"), IMAGES),
    "replicate": (pad(2, 0, 1, 1, 0, -2, mode="replicate"), VOLUMES),
    "circular": (pad(2, 3, mode="circular"), SIGNALS),
    "grid_sample": (partial(F.grid_sample, align_corners=False), IMAGES, (2, 3, 5, 2)),
    "grid_sample cubic": (
        partial(F.grid_sample, mode="bicubic", padding_mode="reflection", align_corners=True),
        IMAGES,
        (2, 3, 5, 2),
    ),
    "grid_sample of volumes": (
        partial(F.grid_sample, mode="nearest", padding_mode="border", align_corners=False),
        VOLUMES,
        (2, 3, 2, 2, 3),
    ),
    "grid_sample on the border": (partial(on_the_border, padding_mode="border"), IMAGES),
    "affine_grid": (lambda theta: F.affine_grid(theta, [2, 1, 3, 2, 4], False), (2, 3, 4)),
    "attention": (attend, *HEADS),
    "attention to itself": (lambda x: attend(x, x, x, is_causal=True, scale=0.3), HEADS[0]),
    "attention with a fully masked row": (lambda *x: attend(*x, MASK), *HEADS),
    "attention with a bias": (attend, *HEADS, (4, 1, 6)),
    "attention by groups": (
        partial(attend, is_causal=True, enable_gqa=True),
        HEADS[0],
        (2, 2, 6, 5),
        (2, 1, 6, 7),
    ),
    "attention that broadcasts": (attend, (3, 1, 2, 3, 5), (4, 1, 6, 5), (6, 2), (3, 1, 1, 3, 6)),
    "attention of three axes": (lambda *x: attend(*x, MASK), (2, 3, 5), (2, 6, 5), (2, 6, 5)),
}


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients_on_a_split_batch(case, local_session):
    function, *shapes = CASES[case]
    devices = [df.LogicalDevice("CPU", driver="numpy")] * 2
    session = local_session(devices=devices, strategy=df.distribute.MirroredStrategy())
    check_layer(function, *drawn(*shapes), session=session)


def test_indices_that_nothing_reads_are_not_built(graph):
    converted(whole(partial(F.max_pool1d, kernel_size=200)), *drawn((2, 3, 200)))
    assert len(graph.get_operations()) < 50


ANY_SIZE = (
    "conv2d depthwise",
    "transposed conv2d",
    "avg_pool2d",
    "adaptive_avg_pool2d",
    "max_pool2d",
)
ANY_SIZE += "batch_norm in training", "group_norm", "nearest twice", "bilinear", "reflect", "unfold"


@pytest.mark.parametrize("case", ANY_SIZE)
def test_one_trace_serves_other_batches_and_images(case):
    function, _, *shapes = CASES[case]
    weights = drawn(*shapes)
    first, other = drawn((5, 4, 11, 13), (3, 4, 9, 15))
    check_layer(lambda x: function(x, *weights), first, also=[[other]])


@pytest.mark.parametrize(
    ("function", "complaint"),
    [
        (F.embedding, "Index 4 is outside"),
        (lambda y, x: F.cross_entropy(x, y), "Target 4 is outside"),
    ],
)
def test_an_index_out_of_range_is_an_error(function, complaint):
    arguments = drawn(torch.tensor([0, 4, 1]), (3, 4))
    with pytest.raises(df.errors.InvalidArgumentError, match=complaint):
        converted(whole(function), *arguments)(*arguments)


def test_a_volume_s_filters_may_be_arguments_of_symbolic_size():
    check_layer(
        F.conv3d, *drawn((5, 4, 6, 7, 8), (9, 4, 2, 3, 3)), also=[drawn(VOLUMES, (3, 4, 2, 3, 3))]
    )


@pytest.mark.parametrize("ends", [[3, 3, 4, 9], [9, 9, 9, 9], [0, 0, 0, 9], [1, 2, 3, 7]])
def test_each_expert_meets_its_own_rows(ends):
    import_module("transformers.integrations.moe")
    product = torch.ops.transformers.grouped_mm_fallback
    check_layer(product, *drawn((9, 3), (4, 3, 2), torch.tensor(ends, dtype=torch.int32)))


QUICK_ON_OPENCL = (
    "max_pool2d",
    "nearest twice",
    "bag's maximum",
    "attention with a fully masked row",
)


@pytest.mark.parametrize(
    "case", [pytest.param(x, marks=() if x in QUICK_ON_OPENCL else pytest.mark.long) for x in CASES]
)
def test_on_opencl(case, local_session):
    function, *shapes = CASES[case]
    session = local_session(devices=1)
    assert session.devices[0].driver != "numpy"
    check_layer(function, *drawn(*shapes), session=session)
