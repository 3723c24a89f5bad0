"""Flags for the server's limits, picture URLs, CORS and TLS, made from the settings' own descriptions."""

import argparse

from pydantic import ValidationError

from impasto.cli.engine_flags import LIMITS_GROUP
from impasto.cli.help_page import section
from impasto.cli.setting_flags import flag_for, setting_options
from impasto.config.yaml_file import fault
from impasto.errors import describe_invalid
from impasto.server.options import HttpOptions

HTTP_GROUP = "the HTTP server"
ACCESS_GROUP = "access: keys, input URLs, other sites' pages (CORS) and HTTPS"
RESULTS_GROUP = "results: picture URLs, video jobs, storage and webhooks"
_GROUP_BY_FIRST_WORD = dict(
    max=LIMITS_GROUP,
    image=RESULTS_GROUP,
    public=RESULTS_GROUP,
    allow=ACCESS_GROUP,
    allowed=ACCESS_GROUP,
    ssl=ACCESS_GROUP,
)


def add_http_flags(parser: argparse.ArgumentParser) -> None:
    for name, info in HttpOptions.model_fields.items():
        title = _GROUP_BY_FIRST_WORD.get(name.partition("_")[0], HTTP_GROUP)
        section(parser, title).add_argument(flag_for(name), **setting_options(name, info))


def http_options(args: argparse.Namespace) -> HttpOptions:
    given = {name: value for name in HttpOptions.model_fields if (value := getattr(args, name)) is not None}
    try:
        return HttpOptions(**given)
    except ValidationError as error:
        first = error.errors()[0]
        raise fault(first["input"], describe_invalid([first])) from None
