"""Progress bars and the model summary."""

import pytest
from lightning.pytorch.utilities.model_summary import ModelSummary

from lightning_offload.integrations.common import progress
from tests.models import Regressor


@pytest.mark.parametrize("enabled", [True, False])
def test_long_work_shows_progress_unless_bars_are_off(monkeypatch, capsys, placement, enabled):
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    titles, stock = [], progress.tqdm

    def bar(**options):
        if not (enabled and options["disable"]):  # Setup hooks are watched without a bar, since they may build nothing.
            titles.append(options["desc"])
        return stock(**options)

    monkeypatch.setattr(progress, "tqdm", bar)
    first = placement.offloaded(enable_progress_bar=enabled, enable_checkpointing=True)
    first.fit(Regressor())
    second = placement.offloaded(enable_progress_bar=enabled, max_epochs=2)
    second.fit(Regressor(), ckpt_path=first.checkpoint_callback.best_model_path)
    output = "".join(capsys.readouterr())
    assert any("Saving" in title for title in titles) and len(set(titles)) > 1
    assert all(title in output for title in titles) if enabled else not output


def test_short_work_shows_no_bar(capsys):
    assert list(progress.track("Moving", [(1, "a"), (2, "b")], enabled=True)) == ["a", "b"]
    assert not capsys.readouterr().err.strip()


class Summarized(Regressor):
    def on_fit_start(self):
        self.seen.append(str(ModelSummary(self, max_depth=-1)))

    on_train_epoch_end = on_fit_start


def test_the_model_summary_is_the_stock_one(placement):
    summaries = []
    for build in (placement.stock, placement.offloaded):
        module = Summarized()
        module.net[0].requires_grad_(False)
        module.example_input_array = next(iter(module.data()))[0]
        build(enable_model_summary=True).fit(module)
        summaries.append(module.seen)
    assert summaries[1] == summaries[0]
