"""Empty an AsyncGradientBucket between backward and the first hook that may read gradients."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins import Precision
from torch import Tensor
from torch.optim import Optimizer

from lightning_offload.bucket import AsyncGradientBucket
from lightning_offload.integrations.common.import_name import EitherCallback
from lightning_offload.shadow import shadow


class GradientFlush(EitherCallback):
    """Adds a bucket's gradients to `.grad` as each backward ends, before any `on_after_backward` hook.

    Args:
        bucket: The bucket that the model's backward functions push to. A new one by default, found at `.bucket`.
    """

    def __init__(self, bucket: AsyncGradientBucket | None = None) -> None:
        if bucket is not None and not isinstance(bucket, AsyncGradientBucket):
            raise TypeError(f"bucket must be an AsyncGradientBucket or None, but it is {bucket!r}.")
        self.bucket = AsyncGradientBucket() if bucket is None else bucket
        self._run = ExitStack()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._run.close()
        self._run.enter_context(flushing(self.bucket, trainer.precision_plugin))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The Tuner starts over after running out of memory in mid-backward, and calls no exception hook.
        self.bucket.clear()

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        self.bucket.require_empty(
            "They were pushed outside Lightning's backward and have missed unscaling. Use self.manual_backward(loss)"
            " instead of loss.backward(), or call bucket.synchronize(self.parameters()) before the step.",
            pl_module,
        )

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._run.close()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._run.close()


def flush(bucket: AsyncGradientBucket, module: LightningModule) -> None:
    """Add all that is pending in the bucket to the `.grad` of the module's parameters."""
    if len(bucket):
        # An optimizer may also train tensors that the module has not registered.
        groups = (group["params"] for optimizer in module.trainer.optimizers for group in optimizer.param_groups)
        bucket.synchronize(chain(module.parameters(), *groups), module)


@contextmanager
def flushing(bucket: AsyncGradientBucket, plugin: Precision) -> Iterator[None]:
    """Flush `bucket` after every backward that goes through `plugin`, and discard what is left on exit.

    `Precision.post_backward` calls the `on_after_backward` hooks, so both a callback and `Strategy.post_backward`
    would come too late. Contexts on one plugin share one wrapper, and so may end in any order.
    """
    wrapper = plugin.post_backward
    flush = wrapper if isinstance(wrapper, _FlushFirst) else _FlushFirst(plugin)
    flush.buckets.append(bucket)
    try:
        yield
    finally:
        flush.remove(bucket)
        bucket.clear()


class _FlushFirst:
    """Stands in for a plugin's `post_backward` until its last bucket is removed."""

    def __init__(self, plugin: Precision) -> None:
        self.buckets: list[AsyncGradientBucket] = []
        self._post_backward = plugin.post_backward
        self._installed = ExitStack()
        self._installed.enter_context(shadow(plugin, "post_backward", self))

    def __call__(self, tensor: Tensor, module: LightningModule) -> Tensor:
        for bucket in self.buckets:
            flush(bucket, module)
        return self._post_backward(tensor, module)

    def remove(self, bucket: AsyncGradientBucket) -> None:
        self.buckets.remove(bucket)
        if not self.buckets:
            self._installed.close()
