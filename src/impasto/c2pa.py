"""C2PA content credentials, which mark each file as generated: `--filter impasto.c2pa:Credentials`."""

import io
import json
import os
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import numpy as np

from impasto.errors import ConfigError, one_line
from impasto.filters import File, Item
from impasto.media.images import encode_image

try:
    import c2pa  # type: ignore[import-untyped]
    from cryptography import x509
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
    from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
except ImportError as error:
    raise ConfigError("content credentials need the c2pa extra: pip install 'impasto[c2pa]'") from error

CERTIFICATE = "IMPASTO_C2PA_CERT"
KEY = "IMPASTO_C2PA_KEY"
TIMESTAMP_AUTHORITY = "IMPASTO_C2PA_TSA_URL"

_GENERATED = "http://cv.iptc.org/newscodes/digitalsourcetype/trainedAlgorithmicMedia"
_BY_CURVE = {"secp256r1": "es256", "secp384r1": "es384", "secp521r1": "es512"}
# A thumbnail would cost a decode of each picture. The rest keeps the library off the network.
_SETTINGS = {
    "builder": {"thumbnail": {"enabled": False}},
    "verify": {"remote_manifest_fetch": False, "ocsp_fetch": False},
}


class Credentials:
    """A filter that signs each file with the certificate and the key that the environment names."""

    must_be_last = True  # any change to a file breaks its signature

    def __init__(self) -> None:
        self._chain = _pem(CERTIFICATE)
        key = _matching_key(_pem(KEY), self._chain)
        self._algorithm = _algorithm(key)
        self._key = key.private_bytes(  # the one form that the library reads
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        self._authority = os.environ.get(TIMESTAMP_AUTHORITY) or None
        if self._authority and not self._authority.startswith(("http://", "https://")):
            raise ConfigError(f"{TIMESTAMP_AUTHORITY} must be an http or https URL")
        self._software = {"name": "Impasto", "version": version("impasto")}
        self._check()

    def __call__(self, item: Item) -> Item | None:
        if not isinstance(item, File):
            return None
        return replace(item, data=self._signed(item.data, item.media_type))

    def _signed(self, data: bytes, media_type: str) -> bytes:
        action = {"action": "c2pa.created", "digitalSourceType": _GENERATED, "softwareAgent": self._software}
        manifest = {
            "claim_generator_info": [self._software],
            "assertions": [{"label": "c2pa.actions.v2", "created": True, "data": {"actions": [action]}}],
        }
        signed = io.BytesIO()
        # Each call has its own native objects, so threads share none.
        with (
            c2pa.Signer.from_info(
                c2pa.C2paSignerInfo(self._algorithm, self._chain, self._key, self._authority)
            ) as signer,
            c2pa.Context.from_dict(_SETTINGS) as context,
            c2pa.Builder(manifest, context) as builder,
        ):
            builder.sign(signer, media_type, io.BytesIO(data), signed)
        return signed.getvalue()

    def _check(self) -> None:
        """Signs a picture and reads it back, so that an unfit certificate shows before any request."""
        try:
            signed = self._signed(encode_image(np.zeros((8, 8, 3), np.uint8)), "image/png")
            with (
                c2pa.Context.from_dict(_SETTINGS) as context,
                c2pa.Reader("image/png", io.BytesIO(signed), context=context) as reader,
            ):
                report = json.loads(reader.json())
        except c2pa.C2paError as error:
            means = f"{CERTIFICATE} and {TIMESTAMP_AUTHORITY}" if self._authority else CERTIFICATE
            raise ConfigError(f"cannot sign with {means}: {one_line(error)}") from None
        if report["validation_state"] == "Invalid":
            reasons = "; ".join(each["explanation"] for each in report["validation_status"])
            raise ConfigError(f"what {CERTIFICATE} signs is not valid: {reasons}")


def _pem(variable: str) -> bytes:
    """The variable's PEM text, or that of the file which it names. No message quotes it, as it may be the key."""
    value = os.environ.get(variable)
    if not value:
        raise ConfigError(f"{variable} is not set; content credentials need {CERTIFICATE} and {KEY}, as PEM files")
    try:
        return os.fsencode(value) if "-----BEGIN" in value else Path(value).expanduser().read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read the file that {variable} names: {error.strerror}") from None


def _matching_key(pem: bytes, chain: bytes) -> PrivateKeyTypes:
    try:
        certificate = x509.load_pem_x509_certificates(chain)[0]
    except ValueError:
        raise ConfigError(f"{CERTIFICATE} holds no certificates in PEM") from None
    try:
        key = serialization.load_pem_private_key(pem, password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise ConfigError(f"{KEY} must hold a private key in PEM, with no password") from None
    if key.public_key() != certificate.public_key():
        raise ConfigError(f"{KEY} is not the key of the first certificate in {CERTIFICATE}")
    return key


def _algorithm(key: PrivateKeyTypes) -> str:
    if isinstance(key, ec.EllipticCurvePrivateKey) and key.curve.name in _BY_CURVE:
        return _BY_CURVE[key.curve.name]
    if isinstance(key, rsa.RSAPrivateKey):
        return "ps256"
    if isinstance(key, ed25519.Ed25519PrivateKey):
        return "ed25519"
    raise ConfigError(f"{KEY} must be a P-256, P-384, P-521, RSA or Ed25519 key")
