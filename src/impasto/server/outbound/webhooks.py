"""OpenAI's events for video jobs, signed as Standard Webhooks prescribes."""

import asyncio
import base64
import hashlib
import hmac
import json
import logging
import ssl
import time
from collections import Counter
from collections.abc import Sequence

import httpx

from impasto.errors import ConfigError
from impasto.server.stored_jobs.outbox import Delivery

logger = logging.getLogger(__name__)

_SECRET_PREFIX = "whsec_"
_LEAST_KEY_BYTES = 16
_ANSWER_SECONDS = 10
_LONGEST_PAUSE = 3600
_RETRY_HOURS = 72


class Webhook:
    """One receiver. Any part of its URL may be a secret, so logs and metrics name it by its place among the flags."""

    def __init__(self, number: int, url: httpx.URL, key: bytes, tls: ssl.SSLContext) -> None:
        self.number = number
        self.destination = hashlib.sha256(str(url).encode()).hexdigest()
        self.outcomes = Counter(delivered=0, failed=0, given_up=0)
        self._url = url
        self._key = key
        self._tls = tls

    async def deliver(self, delivery: Delivery) -> float | None:
        """Tries once. Returns when to try again, or None if there is no next try."""
        failure = await self._post(delivery)
        if failure is None:
            self.outcomes["delivered"] += 1
            return None
        when = next_try(delivery, time.time())
        about = (self.number, delivery.status, delivery.job_id, delivery.tries + 1, failure)
        if when is None:
            self.outcomes["given_up"] += 1
            logger.error("Webhook %d did not take video.%s of %s at try %d, the last: %s", *about)
        else:
            self.outcomes["failed"] += 1
            logger.warning("Webhook %d did not take video.%s of %s at try %d: %s", *about)
        return when

    async def _post(self, delivery: Delivery) -> str | None:
        """Why the receiver did not take the event, or None if it did."""
        digest = hashlib.sha256(f"{delivery.job_id} {delivery.status}".encode()).hexdigest()[:32]
        event = {
            "id": f"evt_{digest}",
            "object": "event",
            "created_at": delivery.created_at,
            "type": f"video.{delivery.status}",
            "data": {"id": delivery.job_id},
        }
        body = json.dumps(event).encode()
        try:
            async with (
                asyncio.timeout(_ANSWER_SECONDS),
                httpx.AsyncClient(verify=self._tls, timeout=None, follow_redirects=False) as client,
                client.stream("POST", self._url, content=body, headers=self._headers(f"wh_{digest}", body)) as answer,
            ):  # its body, which may be endless, is not read
                return None if answer.is_success else f"it answered {answer.status_code}"
        except TimeoutError:
            return f"it did not answer within {_ANSWER_SECONDS} s"
        except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:  # whose text may quote the URL
            return f"it cannot be reached ({type(error).__name__})"

    def _headers(self, message_id: str, body: bytes) -> dict[str, str]:
        timestamp = str(int(time.time()))
        signature = hmac.digest(self._key, f"{message_id}.{timestamp}.".encode() + body, "sha256")
        return {
            "content-type": "application/json",
            "user-agent": "Impasto",
            "webhook-id": message_id,
            "webhook-timestamp": timestamp,
            "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
        }


def next_try(delivery: Delivery, now: float) -> float | None:
    """When to try again after a failure now, or None if the event is too old."""
    last = delivery.created_at + _RETRY_HOURS * 3600
    return min(now + min(2**delivery.tries, _LONGEST_PAUSE), last) if now < last else None


def make_webhooks(urls: Sequence[str], secret: str | None) -> list[Webhook]:
    """The receivers of the flags. No error quotes a URL or the secret."""
    if not urls:
        if secret is not None:
            raise ConfigError("--webhook-secret needs --webhook-url")
        return []
    key = _key_of(secret)
    tls = httpx.create_ssl_context()
    webhooks = [Webhook(number, _parsed(number, url), key, tls) for number, url in enumerate(urls, 1)]
    if len({each.destination for each in webhooks}) < len(webhooks):
        raise ConfigError("the same --webhook-url is given twice")
    return webhooks


def _key_of(secret: str | None) -> bytes:
    if secret is None:
        raise ConfigError("--webhook-url needs --webhook-secret or IMPASTO_WEBHOOK_SECRET")
    secret = secret.strip()
    try:
        key = base64.b64decode(secret.removeprefix(_SECRET_PREFIX), validate=True)
    except ValueError:
        key = b""
    if not secret.startswith(_SECRET_PREFIX) or len(key) < _LEAST_KEY_BYTES:
        raise ConfigError(
            f"the webhook secret must be {_SECRET_PREFIX} and at least {_LEAST_KEY_BYTES} bytes in base64,"
            f" as from: echo {_SECRET_PREFIX}$(openssl rand -base64 32)"
        )
    return key


def _parsed(number: int, text: str) -> httpx.URL:
    try:
        url = httpx.URL(text)
        if url.scheme in ("http", "https") and url.host and 0 < (url.port or 80) < 2**16 and " " not in text:
            return url
    except (httpx.InvalidURL, UnicodeError):
        pass
    raise ConfigError(f"--webhook-url number {number} is not an http:// or https:// URL")
