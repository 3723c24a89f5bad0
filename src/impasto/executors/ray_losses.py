"""Says why a group on Ray ended, in the engine's errors, whose class decides whether a request is blamed."""

from collections.abc import Sequence

from impasto.errors import GenerationError, ImpastoError, OutOfMemoryError, WorkerLostError


def as_loss(error: Exception, what_happened: str) -> ImpastoError:
    """What a call to Ray raised, as one of ours."""
    from ray import exceptions

    if isinstance(error, exceptions.RayTaskError) and isinstance(error.cause, ImpastoError):
        return error.cause
    # Ray's messages run to many lines. The memory monitor's begins with the reason, and the others end with it.
    lines = (str(error).strip() or type(error).__name__).splitlines()
    if isinstance(error, exceptions.OutOfMemoryError):
        return OutOfMemoryError(f"{what_happened}: {lines[0][:300]}")
    return WorkerLostError(f"{what_happened}: {lines[-1][:300]}")


def may_be_an_echo(error: ImpastoError) -> bool:
    """Whether a rank might raise this only because its peer in a collective has gone."""
    return type(error) is GenerationError


def first_cause(errors: Sequence[ImpastoError]) -> ImpastoError:
    """Of the ranks' errors in the order of their arrival, the one that led to the others."""
    return next((error for error in errors if not may_be_an_echo(error)), errors[0])
