import csv
import io
import json
from dataclasses import replace

import pytest
import torch
from helpers import TINY, flatten_weights, make_asymmetric_solid
from lightning.pytorch.loggers import CSVLogger
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import u3d_pyro as u3d
from u3d_pyro.training import loggers, loop

CONFIG = u3d.Config(**TINY)


def read_rows(run, split):
    rows = map(json.loads, (run.path / "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if row["split"] == split]


class StopAt(u3d.Callback):
    def __init__(self, step, error=None):
        self.step, self.error, self.events = step, error, []

    def on_train_start(self, run):
        self.events.append(("start", run.progress.steps))

    def on_step_end(self, run, batch):
        torch.rand(3)  # A callback's random numbers must not change training.
        self.should_stop = run.progress.steps == self.step
        if self.should_stop and self.error:
            raise self.error

    def on_train_end(self, run):
        self.events.append(("end", u3d.load(run.path).progress.steps))


@pytest.mark.parametrize("config", [CONFIG, u3d.VolumesConfig(width=8, steps=2)], ids=["images", "volumes"])
def test_tensorboard_has_the_logged_curves_and_images_of_validation_objects(config, data, tmp_path, monkeypatch):
    monkeypatch.setattr(loggers, "MIN_IMAGE_INTERVAL", 0)
    monkeypatch.setattr(loop, "MIN_VALIDATION_INTERVAL", 1)
    run = u3d.train(data, tmp_path / "run", replace(config, steps=2))
    events = EventAccumulator(str(run.path / "tensorboard")).Reload()
    for split, name in ("train", "kl_z_1"), ("val", "neg_elbo"):
        expected = [(row["step"], pytest.approx(row[name])) for row in read_rows(run, split)]
        assert [(event.step, event.value) for event in events.Scalars(f"{split}/{name}")] == expected
    images = events.Images("val/objects")
    assert [image.step for image in images] == [1, 2]
    assert len(Image.open(io.BytesIO(images[0].encoded_image_string)).getcolors(2**24)) > 10


def test_a_validation_object_outside_the_training_cameras_does_not_stop_training(tmp_path, monkeypatch):
    monkeypatch.setattr(loggers, "MIN_IMAGE_INTERVAL", 0)
    items = [
        u3d.Item(split, split, views=u3d.cast(make_asymmetric_solid(), u3d.Camera.orbit(torch.arange(4.0) * 90, tilt)))
        for split, tilt in (("train", 0), ("val", 70))
    ]
    dataset = u3d.write_dataset(tmp_path / "d.h5", items)
    assert u3d.train(dataset, tmp_path / "run", replace(CONFIG, steps=2), guide="template").progress.steps == 2


def test_a_lightning_logger_gets_the_config_and_every_row(data, tmp_path):
    logger = CSVLogger(tmp_path / "logs", version="")
    run = u3d.train(data, tmp_path / "run", CONFIG, loggers=[logger])
    (metrics_file,) = (tmp_path / "logs").rglob("metrics.csv")
    rows = csv.DictReader(metrics_file.read_text().splitlines())
    actual = [float(row["val/neg_elbo"]) for row in rows if row["val/neg_elbo"]]
    assert actual == [row["neg_elbo"] for row in read_rows(run, "val")]
    assert "width: 8" in metrics_file.with_name("hparams.yaml").read_text()


def test_a_run_that_a_callback_stops_or_fails_resumes_to_the_same_weights(data, tmp_path, no_gpu):
    expected, callback = u3d.train(data, tmp_path / "expected", CONFIG), StopAt(2)
    assert u3d.train(data, tmp_path / "run", CONFIG, callbacks=[callback]).progress.steps == 2
    assert callback.events == [("start", 0), ("end", 2)]
    with pytest.raises(ZeroDivisionError):
        u3d.train(data, tmp_path / "run", resume=True, callbacks=[StopAt(4, ZeroDivisionError())])
    assert u3d.load(tmp_path / "run").progress.steps == 4
    actual = u3d.train(data, tmp_path / "run", resume=True)
    assert torch.equal(flatten_weights(actual.networks), flatten_weights(expected.networks))


def test_callbacks_are_refused_where_other_processes_would_train(data, tmp_path):
    with pytest.raises(u3d.InputError, match="a logger or a callback"):
        u3d.train(data, tmp_path / "run", replace(CONFIG, devices=2), callbacks=[u3d.Callback()])
    assert not list(tmp_path.iterdir())
