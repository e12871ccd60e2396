"""Two real gloo processes. The checks share one launch, which is most of their cost."""

import torch
import torch.distributed as dist
from lightning.pytorch.plugins import Precision

from examples import tensor_parallel as example
from lightning_offload import GradientFlush
from tests.integrations.trainer.test_flush import Gained
from tests.integrations.trainer.test_precision import Net, assert_same_training, fit, ours


def check_the_example_matches_one_process():
    parallel = example.train(enable_progress_bar=False, accumulate_grad_batches=2)
    whole = fit(example.Regression(), Precision(), max_epochs=2, accumulate_grad_batches=2).model
    for actual, block in zip(parallel.blocks, whole.blocks, strict=True):
        torch.testing.assert_close(actual.state_dict(), example.ParallelBlock(block, None).state_dict())
        assert (actual.gain != 1).all()


def check_the_collectives_stay_pending_through_backward():
    bucket = GradientFlush().bucket
    example.Regression(bucket).blocks(torch.ones(2, example.WIDTH)).sum().backward()
    assert len(bucket) == 3
    bucket.clear()


def check_an_overflow_on_one_rank_skips_on_all():
    options = {"devices": 2, "strategy": example.TensorParallelStrategy(), "use_distributed_sampler": False}
    trainer = fit(Net({3} if dist.get_rank() == 1 else ()), ours(), **options)
    assert trainer.precision_plugin.skipped_steps == 1
    assert_same_training(trainer, fit(Net({3}), ours()))


def check_precision_and_flush_work_under_stock_ddp():
    flush = GradientFlush()
    options = {"devices": 2, "strategy": "ddp", "use_distributed_sampler": False, "accumulate_grad_batches": 2}
    trainer = fit(Gained(flush.bucket), ours(), callbacks=[flush], **options)
    assert_same_training(trainer, fit(Gained(), ours(), accumulate_grad_batches=2), 1e-6)


def checks():
    check_the_example_matches_one_process()
    check_the_collectives_stay_pending_through_backward()
    check_an_overflow_on_one_rank_skips_on_all()
    check_precision_and_flush_work_under_stock_ddp()


def test_on_two_ranks():
    example.launch(checks)
