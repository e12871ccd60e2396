"""Real DeepSpeed, in one and in two processes, against this package's engine and the stock Trainer."""

import pytest
import torch

from lightning_offload import OffloadStrategy
from lightning_offload.integrations.deepspeed.strategy import DeepSpeedOffloadStrategy
from tests.integrations.deepspeed.engine_runs import OVERFLOW, config_of, module_of, tied_and_frozen
from tests.integrations.deepspeed.support import (
    NEEDS_DEEPSPEED,
    SHARED_CONFIGS,
    Net,
    fit,
    loader,
    make_trainer,
    run_on_deepspeed,
)

pytestmark = [*NEEDS_DEEPSPEED, pytest.mark.needs("libaio-dev")]
TRAINED = {1: ["stage0", "stage2", "nvme"], 2: ["stage1", "stage2", "stage3", "nvme"]}
OTHERS = {1: ["overflow", "shared_configs"], 2: ["from_budget", "built_early"]}
each_run = pytest.mark.parametrize(("ranks", "case"), [(n, case) for n, cases in TRAINED.items() for case in cases])


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The folder of each case, by the number of ranks and the case's name."""
    folders = {}
    for ranks in TRAINED:
        root, cases = tmp_path_factory.mktemp("deepspeed"), TRAINED[ranks] + OTHERS[ranks]
        run_on_deepspeed("engine_runs", root, ranks, *cases)
        folders |= {(ranks, case): root / case for case in cases}
    return folders


def result_in(folder):
    return torch.load(folder / "result.pt")


def on_our_engine(folder, case, **options):
    return fit(folder, OffloadStrategy(deepspeed_config=config_of(case)), module_of(case), max_epochs=2, **options)


@each_run
def test_both_engines_give_one_loss_curve_across_a_resume(runs, tmp_path, ranks, case):
    result, ours = result_in(runs[ranks, case]), on_our_engine(tmp_path, case)
    assert result["ranks"] == ranks
    assert result["losses"] + result["resumed"]["losses"] == pytest.approx(ours.losses, rel=1e-5)
    torch.testing.assert_close(result["rates"] + result["resumed"]["rates"], ours.rates)
    assert result["optimizer"] == ("AdamW" if case in ("stage0", "stage1") else "DeepSpeedCPUAdam")
    assert (result["swapped"] > 0) == (case == "nvme")
    assert not list((runs[ranks, case] / "swap").glob("*"))


@each_run
def test_the_export_resumes_on_our_engine(runs, tmp_path, ranks, case):
    ours = on_our_engine(tmp_path, case, ckpt_path=runs[ranks, case] / "whole.ckpt")
    assert ours.losses == pytest.approx(result_in(runs[ranks, case])["resumed"]["losses"], rel=1e-5)
    assert ours.batches == 20


@each_run
def test_evaluation_agrees_with_stock_lightning_on_the_export(runs, tmp_path, ranks, case):
    result, path = result_in(runs[ranks, case]), runs[ranks, case] / "whole.ckpt"
    [stock] = make_trainer(tmp_path).test(module_of(case), loader(), ckpt_path=path, weights_only=True, verbose=False)
    assert [result["test_loss"], result["loaded_test_loss"]] == pytest.approx([stock["loss"]] * 2, rel=1e-5)


@each_run
def test_no_checkpoint_names_a_module_of_ours_which_might_move(runs, ranks, case):
    files = [runs[ranks, case] / "whole.ckpt", *(runs[ranks, case] / "sharded.ckpt").rglob("*.pt")]
    assert len(files) > 1 and not [file for file in files if b"lightning_offload" in file.read_bytes()]


def test_the_export_resumes_on_stock_lightning(runs, tmp_path):
    folder, options = runs[2, "stage2"], {"accumulate_grad_batches": 3, "gradient_clip_val": 0.5, "max_epochs": 2}
    stock = fit(tmp_path, module=module_of("stage2"), ckpt_path=folder / "whole.ckpt", **options)
    assert stock.losses == pytest.approx(result_in(folder)["resumed"]["losses"], rel=1e-5)


def test_the_export_of_tied_and_frozen_weights_is_stock_lightnings(runs, tmp_path):
    fit(tmp_path, module=tied_and_frozen()).trainer.save_checkpoint(tmp_path / "stock.ckpt")
    stock, exported = torch.load(tmp_path / "stock.ckpt"), torch.load(runs[2, "built_early"] / "whole.ckpt")
    torch.testing.assert_close(exported["state_dict"], stock["state_dict"])
    [stock], [exported] = stock["optimizer_states"], exported["optimizer_states"]
    torch.testing.assert_close(exported["state"], stock["state"])
    assert exported["param_groups"] == stock["param_groups"]


def test_a_config_written_from_a_budget_trains_as_stock_lightning(runs, tmp_path):
    result = result_in(runs[2, "from_budget"])
    assert "Raise max_memory['cpu'] to at least" in result["error"]
    assert (result["zero"]["stage"], result["optimizer"]) == (3, "DeepSpeedCPUAdam")
    assert result["losses"] == pytest.approx(fit(tmp_path).losses, rel=1e-5)


def test_overflows_hold_the_scheduler_on_both_engines(runs, tmp_path):
    # Most CPUs can't run DeepSpeed in fp16, so it skipped the same steps in bf16.
    strategy = OffloadStrategy(deepspeed_config=OVERFLOW | {"fp16": {"enabled": True, "initial_scale_power": 4}})
    result, ours = result_in(runs[1, "overflow"]), fit(tmp_path, strategy, Net(overflow_at=(2, 5)))
    assert result["rates"] == ours.rates
    assert result["losses"] == pytest.approx(ours.losses, rel=0.02)


@pytest.mark.skipif(not SHARED_CONFIGS, reason="needs the public configs")
def test_public_configs_train(runs):
    results = result_in(runs[1, "shared_configs"])
    assert results
    for result in results.values():
        assert sum(result["losses"][10:]) < sum(result["losses"][:10])


def test_bad_use(tmp_path):
    with pytest.raises(ValueError, match="only one"):
        DeepSpeedOffloadStrategy({}, max_memory={"cpu": "1GiB"})
    with pytest.raises(ValueError, match="'zero_optimization.stage'"):
        DeepSpeedOffloadStrategy({"zero_optimization": {"stages": 3}})
    with pytest.raises(RuntimeError, match="nothing to export"):
        DeepSpeedOffloadStrategy().export_checkpoint(tmp_path / "x.ckpt")
    with pytest.raises(ValueError, match="ordinary .ckpt"):
        DeepSpeedOffloadStrategy().load_checkpoint(tmp_path / "x.ckpt")


def test_arguments_come_from_yaml():
    parser = pytest.importorskip("jsonargparse").ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(DeepSpeedOffloadStrategy, "strategy")
    for text in (
        "max_memory: {0: 10GiB, cpu: 3e10}, offload_folder: swap",
        "deepspeed_config: {bf16: {enabled: true}}",
    ):
        parsed = parser.parse_string(f"strategy: {{{text}}}")
        assert isinstance(
            parser.instantiate_classes(parser.parse_string(parser.dump(parsed))).strategy, DeepSpeedOffloadStrategy
        )
