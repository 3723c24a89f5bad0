"""Checkpoints of pipelines that have no family, made from those of pipelines with the same components."""

import json
import shutil
from contextlib import closing, contextmanager
from unittest.mock import patch

from impasto.catalog import model
from impasto.config.build import build_config
from impasto.engine.engine import Engine
from impasto.worker.signature import describe_with_siblings


def as_pipeline(pipeline, source, folder):
    """A copy of the checkpoint, whose index names another pipeline."""
    shutil.copytree(source, folder)
    index = folder / "model_index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"_class_name": pipeline}))
    return folder


def describing_here():
    """Reads a call's arguments in this process, which has diffusers already."""
    return patch.object(model, "describe_pipeline", lambda name, *classes: describe_with_siblings(*classes))


@contextmanager
def stock_engine(folder, **settings):
    with describing_here():
        engine = Engine(build_config(model=folder, dtype="float32", **dict(enforce_eager=True) | settings))
    with closing(engine):
        engine.started.result()
        yield engine
