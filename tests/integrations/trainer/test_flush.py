import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.plugins import Precision
from torch import nn

from lightning_offload import AsyncGradientBucket, GradientFlush
from tests.integrations.trainer.test_precision import Net, assert_same_training, fit, ours, stock
from tests.test_bucket import LateProduct


class Gained(Net):
    """Its gain gets its gradient through the bucket, if there is one. At batch 2 that gradient alone overflows."""

    def __init__(self, bucket=None, manual=False, spike=1.0):
        super().__init__(optimizer=torch.optim.SGD)
        self.bucket, self.automatic_optimization, self.spike = bucket, not manual, spike
        self.gain = nn.Parameter(torch.ones(4))

    def training_step(self, batch, batch_idx):
        x = self.layers(batch).float()
        loss = self.gained(x).square().mean()
        if batch_idx == 2:
            loss = loss + self.spike * self.gained(x.detach()).sum()
        if self.automatic_optimization:
            return loss
        self.optimizers().zero_grad()
        self.run_backward(loss)
        return self.optimizers().step()

    def gained(self, x):
        return x * self.gain if self.bucket is None else LateProduct.apply(x, self.gain, self.bucket)

    def run_backward(self, loss):
        self.manual_backward(loss)


class Reader(Callback):
    def __init__(self):
        self.seen = []

    def on_after_backward(self, trainer, pl_module):
        self.seen.append(pl_module.gain.grad.clone())


@pytest.mark.parametrize("manual", [False, True])
@pytest.mark.parametrize(("plugin", "spike"), [(Precision, 1.0), (stock, 1e38), (ours, 1e38)])
def test_earlier_callbacks_unscaling_and_clipping_see_whole_gradients(plugin, spike, manual):
    options = {} if manual else {"accumulate_grad_batches": 2, "gradient_clip_val": 0.05}
    flush, reader, reference = GradientFlush(), Reader(), Reader()
    actual = fit(Gained(flush.bucket, manual, spike), plugin(), callbacks=[reader, flush], **options)
    expected = fit(Gained(None, manual, spike), plugin(), callbacks=[reference], **options)
    assert_same_training(actual, expected, 1e-6)
    torch.testing.assert_close(reader.seen, reference.seen, equal_nan=True)
    assert "post_backward" not in vars(actual.precision_plugin)


def test_a_bare_backward_is_reported_and_everything_is_undone():
    class Bare(Gained):
        def run_backward(self, loss):
            loss.backward()

    plugin, flushes = Precision(), [GradientFlush(), GradientFlush()]
    with pytest.raises(RuntimeError, match="bucket: gain. .*manual_backward"):
        fit(Bare(flushes[1].bucket, manual=True), plugin, callbacks=list(flushes))
    assert len(flushes[1].bucket) == 0
    assert "post_backward" not in vars(plugin)


def test_leftovers_of_an_abandoned_backward_are_dropped():
    flush = GradientFlush()
    model = Gained(flush.bucket)
    flush.bucket.push(None, torch.ones(4), model.gain)
    assert_same_training(fit(model, Precision(), callbacks=[flush]), fit(Gained(), Precision()), 1e-6)


def test_the_bucket_argument():
    bucket = AsyncGradientBucket()
    assert GradientFlush(bucket).bucket is bucket
    with pytest.raises(TypeError, match="must be an AsyncGradientBucket"):
        GradientFlush(AsyncGradientBucket)
