"""Decides whether an error fails one job, or ends the worker."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from impasto.errors import RequestError, as_failure
from impasto.messages import Done

logger = logging.getLogger(__name__)


def is_fatal(error: Exception, has_peers: bool) -> bool:
    """Whether the worker cannot go on: its peers may be inside a collective, or its device in a bad state."""
    return has_peers or isinstance(error, torch.AcceleratorError)


@contextmanager
def failing_alone(job_id: str, done: Done, has_peers: bool) -> Iterator[None]:
    """Records an error inside as this job's, unless it is fatal. Every rank raises a RequestError at the same point."""
    try:
        yield
    except RequestError as error:
        done.failures[job_id] = error
    except Exception as error:
        if is_fatal(error, has_peers):
            raise
        logger.exception("Job %s failed", job_id)
        done.failures[job_id] = as_failure(error)
