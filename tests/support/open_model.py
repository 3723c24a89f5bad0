"""A program that opens models and prints what it found. The hub's client reads its settings once, as it is imported."""

import json
import sys

from impasto.catalog.model import open_model, reopen_model
from impasto.config.build import build_config
from impasto.errors import ImpastoError


def describe(settings):
    try:
        config = build_config(**settings)
        model = open_model(config)
    except ImpastoError as error:
        return dict(error=str(error))
    checkpoint, on_a_node = model.checkpoint, reopen_model(model, config)
    assert (on_a_node.card, on_a_node.stored_bytes) == (model.card, model.stored_bytes)
    files = {part: checkpoint.weight_files(part) for part in checkpoint.weighted_components()}
    assert files == {part: on_a_node.checkpoint.weight_files(part) for part in files}
    return dict(base=checkpoint.repo, card=model.card_id, **{part: paths[0].name for part, paths in files.items()})


if __name__ == "__main__":
    print(json.dumps([describe(settings) for settings in json.loads(sys.argv[1])]))
    assert "torch" not in sys.modules
