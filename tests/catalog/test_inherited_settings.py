"""pydantic takes a field from the first base that has it, even if that one only inherits it and a later one sets it."""

from impasto.catalog import pipeline  # noqa: F401
from impasto.catalog.settings import Settings
from impasto.families import FAMILIES


def descendants(kind):
    for child in kind.__subclasses__():
        yield child
        yield from descendants(child)


def test_a_field_is_that_of_the_class_which_python_would_take_it_from():
    mixed = {kind for kind in descendants(Settings) if len(kind.__bases__) > 1}
    assert FAMILIES
    assert {"Flux1ControlSettings", "ClipPipelineSettings"} <= {kind.__name__ for kind in mixed}
    wrong = []
    for kind in mixed:
        for name, field in kind.model_fields.items():
            owner = next(base for base in kind.__mro__ if name in vars(base).get("__annotations__", ()))
            if repr(field) != repr(owner.model_fields[name]):
                wrong.append(f"{kind.__name__}.{name}")
    assert wrong == []
