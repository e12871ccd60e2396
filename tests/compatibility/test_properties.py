"""Any mix of model, optimizer, Trainer flags, placement and activations policy trains as under the stock Trainer."""

from functools import partial

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn, optim

from tests.compatibility.test_optimizers import configured
from tests.models import Regressor, Residual, loader
from tests.parity import DEVICE_COUNT, Placement, check, reset_devices

BLOCKS = st.fixed_dictionaries(
    {
        "hidden": st.sampled_from([1, 7, 64, 301]),
        "dropout": st.sampled_from([0.0, 0.3]),
        "norm": st.sampled_from([nn.LayerNorm, nn.BatchNorm1d, nn.Identity]),
    }
)
ROLES = st.sampled_from(["plain", "plain", "frozen", "twice", "tied"])
OPTIMIZERS = st.sampled_from(
    [
        *map(configured, [optim.SGD, optim.AdamW, optim.NAdam, optim.RAdam, optim.Adagrad, optim.Adadelta]),
        configured(optim.SGD, momentum=0.9),
        configured(optim.Adam, amsgrad=True),
        configured(optim.Adafactor, eps=(1e-3, 1e-3)),
    ]
)
FLAGS = st.fixed_dictionaries(
    {},
    optional={
        "accumulate_grad_batches": st.integers(2, 3),
        "gradient_clip_val": st.sampled_from([0.01, 1.0]),
        "gradient_clip_algorithm": st.sampled_from(["norm", "value"]),
        "val_check_interval": st.integers(1, 3),
        "num_sanity_val_steps": st.just(1),
        "inference_mode": st.just(False),
        "max_epochs": st.just(2),
        "precision": st.just("64-true"),
    },
)


def assemble(width, blocks):
    net = nn.Sequential(nn.Linear(width, width))
    for options, role in blocks:
        block = Residual(width, **options).requires_grad_(role != "frozen")
        if role == "tied":
            block.down.bias = net[0].bias
        net.extend([block] * (2 if role == "twice" else 1))
    return net


@st.composite
def placements(draw, layers):
    accelerated, callback = draw(st.booleans()), draw(st.booleans())
    devices = 0 if not accelerated else 1 if callback else min(DEVICE_COUNT, draw(st.integers(1, 2)))
    homes = st.sampled_from(["disk", "cpu", *range(devices)])
    # The first layer is left to the disk, so that something is always offloaded.
    device_map = {"": "disk"} | {f"net.{index}": draw(homes) for index in layers}
    policy = draw(st.sampled_from(["auto", "keep", "offload", "recompute"]))
    return Placement(accelerated, {"device_map": device_map, "activations": policy}, callback, max(devices, 1))


@settings(max_examples=60, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
@given(st.sampled_from([3, 16, 33]), st.lists(st.tuples(BLOCKS, ROLES), max_size=3), OPTIMIZERS, FLAGS, st.data())
def test_any_mix(width, blocks, optimizer, flags, data):
    reset_devices()
    names = [name for name, _ in assemble(width, blocks).named_children()][1:]
    placement = data.draw(placements(names))
    if placement.devices > 1:
        # Each device draws from a generator of its own, so dropout there can't match one device's.
        blocks = [(options | {"dropout": 0.0}, role) for options, role in blocks]
    batches = partial(loader, batches=5, size=16, width=width)
    check(partial(Regressor, partial(assemble, width, blocks), optimizer, batches), placement, tolerance=1e-4, **flags)
