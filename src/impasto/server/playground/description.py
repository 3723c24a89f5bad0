"""A served model as the page sees it: its form, the operator's limits, and what a result's repetition rests on."""

import hashlib
from typing import Any

from impasto.catalog.lora_choices import MAX_LORAS
from impasto.delivery.origin import resolved_values
from impasto.delivery.record import PLAIN_SETTINGS, WEIGHT_SETTINGS
from impasto.engine.engine import Engine
from impasto.media.pictures import MAX_INPUT_BYTES
from impasto.server.guards.limits import LIMIT_OF
from impasto.server.playground.form import describe_form
from impasto.server.service import Service


def describe_service(service: Service) -> dict[str, Any]:
    """It blocks, since it walks the adapters' folder."""
    engine = service.engine
    operator = engine.config.default_sampling_params
    form = describe_form(engine.model, engine.intake.defaults)
    form["defaults"]["seed"] = operator.get("seed")
    if not engine.makes_video:
        form["defaults"]["n"] = form["presets"]["n"] = operator.get("num_outputs_per_prompt") or 1
    noise = {"generator_device": operator.get("generator_device") or "cpu"}
    return {
        "name": service.names[0],
        "video": engine.makes_video,
        **form,
        "adapters": [card["id"] for card in engine.loras.cards() if card["source"] != "merged"],
        "most_adapters": MAX_LORAS,
        "most_bytes": MAX_INPUT_BYTES,
        "limits": {name: getattr(service.options, option) for name, option in LIMIT_OF.items()},
        "all_defaults": resolved_values(engine.intake.defaults) | noise,
        "weights": _weights_digest(engine),
    }


def _weights_digest(engine: Engine) -> str:
    """Changes when the same name stands for other weights, or runs them another way. It shows no path."""
    settings = engine.config.model_dump_json(include={*PLAIN_SETTINGS, *WEIGHT_SETTINGS, "lora_path", "lora_scale"})
    return hashlib.sha256(f"{engine.model.checkpoint.folder!r} {settings}".encode()).hexdigest()[:16]
