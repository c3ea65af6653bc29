import csv
import re
import threading
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout

from lightning_memsize.errors import MemSizeWarning
from lightning_memsize.result import Moment
from tests.monitor.runs import MIB, Net, Rows, batches, fit, monitor, planned, trainer_with

PHASES = ("forward", "backward", "optimizer", "validation")
PLAN = dict.fromkeys(PHASES, MIB)


@pytest.mark.parametrize("accumulate", [1, 3])
def test_keys_are_logged_at_the_steps_of_the_users_metrics(accumulate):
    logger = Rows()
    options = {"logger": logger, "log_every_n_steps": 2, "accumulate_grad_batches": accumulate, "max_epochs": 2}
    callback = fit(Net(), batches(4 * accumulate), batches(2), monitor(planned(PLAN)), **options)
    for phase in PHASES:
        expected = logger.steps("val_loss" if phase == "validation" else "loss")
        assert logger.steps(f"memsize/peak_mib/{phase}") == expected
        assert logger.series(f"memsize/predicted_mib/{phase}") == dict.fromkeys(expected, 1)
        assert max(logger.series(f"memsize/peak_mib/{phase}").values()) == callback.measured[phase] / MIB
    for key in ("reserved_mib", "headroom_mib", "host_rss_mib", "prediction_error_pct"):
        assert set(logger.steps(f"memsize/{key}")) == set(logger.steps("loss"))
    highest = max(callback.measured.values())
    assert logger.series("memsize/prediction_error_pct")[7] == pytest.approx(100 * (MIB - highest) / highest)


@pytest.mark.parametrize(("count", "steps"), [(3, [2]), (7, [4, 6])])
def test_short_runs_and_tails_are_logged(count, steps):
    logger = Rows()
    fit(Net(), batches(count), logger=logger, log_every_n_steps=5)
    assert logger.steps("memsize/peak_mib/forward") == steps


def test_one_callback_serves_every_stage_and_leaves_results_alone():
    logger, callback, model = Rows(), monitor(), Net()
    trainer = trainer_with(callback, logger=logger)
    trainer.fit(model, batches(3))
    assert set(trainer.callback_metrics) == set(trainer.logged_metrics) == {"loss"}
    assert [set(row) for row in trainer.validate(model, batches(3), verbose=False)] == [{"val_loss"}]
    assert [set(row) for row in trainer.test(model, batches(3), verbose=False)] == [{"test_loss"}]
    assert len(trainer.predict(model, batches(3))) == 3
    assert logger.steps("memsize/peak_mib/validation") == logger.steps("val_loss")
    assert logger.steps("memsize/peak_mib/test") == logger.steps("test_loss")
    assert logger.steps("memsize/peak_mib/predict") == [3]
    assert set(callback.measured) == {*PHASES, "test", "predict"}


def test_headroom_follows_the_budget():
    logger = Rows()
    callback = fit(Net(), batches(2), None, monitor(planned(PLAN, budget_bytes=10 * MIB)), logger=logger)
    assert logger.series("memsize/headroom_mib") == {1: 10 - max(callback.measured.values()) / MIB}


def test_real_loggers_get_scalars_the_report_and_the_picture(tmp_path):
    note = "See `a` ``` **b** <script>c</script> [d](e)."
    timeline = tuple(Moment(phase, {"parameters": MIB}) for phase in PHASES[:3])
    estimate = planned(PLAN, notes=(note,), timeline=timeline)
    board, table = TensorBoardLogger(tmp_path, name="board"), CSVLogger(tmp_path, name="table")
    fit(Net(), batches(4), None, monitor(estimate), logger=[board, table], log_every_n_steps=2)
    events = EventAccumulator(board.log_dir).Reload()
    assert [event.step for event in events.Scalars("memsize/peak_mib/forward")] == [1, 3]
    assert len(events.Images("memsize/timeline")) == 1
    (text,) = events.Tensors("memsize/report/text_summary")
    html = markdown_to_safe_html(text.tensor_proto.string_val[0])
    assert set(re.findall(r"<(\w+)", html)) == {"pre", "code"}
    assert "``` **b** &lt;script&gt;c&lt;/script&gt; [d](e)" in html
    rows = csv.DictReader((Path(table.log_dir) / "metrics.csv").read_text().splitlines())
    assert [row["step"] for row in rows if row["memsize/peak_mib/forward"]] == ["1", "3"]


def test_each_kind_of_line_in_tensorboard_is_a_run_of_its_own_beside_the_users_layout(tmp_path):
    board = TensorBoardLogger(tmp_path)
    board.experiment.add_custom_scalars({"Mine": {"loss": ["Multiline", ["loss"]]}})
    estimate, threads = planned(PLAN), threading.active_count()
    fit(Net(), batches(4), batches(1), monitor(estimate), logger=board, log_every_n_steps=1)
    assert threading.active_count() <= threads

    main = EventAccumulator(board.log_dir).Reload()
    lines = {path.name: EventAccumulator(str(path)).Reload() for path in Path(board.log_dir).glob("memsize/*/")}

    def values(events, tag):
        return [event.value for event in events.Scalars(tag)]

    peaks_mib = zip(*(values(main, f"memsize/peak_mib/{phase}") for phase in PHASES[:3]), strict=True)
    assert values(lines["measured"], "memory_GiB/device")[:4] == pytest.approx([max(each) / 1024 for each in peaks_mib])
    assert set(values(lines["predicted"], "memory_GiB/device")) == {estimate.peak_bytes / 2**30}
    assert set(values(lines["budget"], "memory_GiB/phase_validation")) == {estimate.budget_bytes / 2**30}
    assert values(lines["budget"], "memory_GiB/host")[-1] > values(lines["measured"], "memory_GiB/host")[-1] > 0

    def categories(events):
        (event,) = events.Tensors("custom_scalars__config__")
        return Layout.FromString(event.tensor_proto.string_val[0]).category

    assert [category.title for category in categories(main)] == ["Mine"]
    patterns = [tag for each in categories(lines["measured"]) for chart in each.chart for tag in chart.multiline.tag]
    for tag in lines["measured"].Tags()["scalars"]:
        assert sum(bool(re.match(pattern, tag)) for pattern in patterns) == 1


def test_a_logger_that_refuses_our_keys_is_dropped_alone():
    class Refusing(Rows):
        def log_metrics(self, metrics, step=None):
            if "loss" not in metrics:
                raise ValueError("no slashes")

    logger = Rows()
    with pytest.warns(MemSizeWarning, match="Refusing failed.*no slashes") as caught:
        fit(Net(), batches(3), logger=[Refusing(), logger], log_every_n_steps=1)
    assert sum(issubclass(item.category, MemSizeWarning) for item in caught) == 1
    assert logger.steps("memsize/peak_mib/forward") == [0, 1, 2]


@pytest.mark.parametrize("verbose", [True, False])
def test_summary(verbose, capsys):
    fit(Net(), batches(3), None, monitor(planned(PLAN), verbose=verbose))
    output = capsys.readouterr().out
    assert bool(re.search(r"^backward +1.00 MiB +[\d.]+ KiB +\+[\d.]+%$", output, re.M)) == verbose


@pytest.mark.parametrize(
    ("factor", "fields", "attributes", "warning"),
    [
        (1.05, {}, {}, None),
        (1.5, {}, {}, r"off by \+50%"),
        (0.5, {}, {}, "off by -50%"),
        (0.5, {"method": "partial"}, {}, None),
        (0.5, {}, {"live": False}, None),
        (1.5, {}, {"for_worst_case": True}, None),
        (0.5, {}, {"for_worst_case": True}, "off by -50%"),
    ],
)
def test_a_wrong_prediction_warns_once(factor, fields, attributes, warning, recwarn):
    class Wide(Net):
        def loss(self, batch):
            torch.empty(40 * MIB, dtype=torch.uint8)
            return super().loss(batch)

    logger, callback = Rows(), monitor(planned({"forward": int(factor * 40 * MIB)}, **fields))
    callback.plan_fields = attributes
    fit(Wide(), batches(6), None, callback, logger=logger)
    messages = [str(item.message) for item in recwarn if issubclass(item.category, MemSizeWarning)]
    assert [bool(re.search(warning, message)) for message in messages] == ([True] if warning else [])
    comparable = "method" not in fields and "live" not in attributes
    assert bool(logger.steps("memsize/prediction_error_pct")) == comparable
