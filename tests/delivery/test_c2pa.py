"""Content credentials, as the library's own reader finds them."""

import io
import json
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import c2pa
import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from impasto.delivery import Delivery
from impasto.delivery.reading import read_record
from impasto.errors import ConfigError
from tests.delivery.certificates import key_text, new_key, write_chain
from tests.delivery.samples import FORMATS, file_of, record
from tests.delivery.test_records import decoded

FILTER = "impasto.c2pa:Credentials"


@pytest.fixture
def load(monkeypatch, tmp_path):
    def load(variables=None, after=(), **chain):
        for name, value in (write_chain(tmp_path, **chain) | (variables or {})).items():
            monkeypatch.setenv(name, value)
        return Delivery.load([FILTER, *after])

    return load


def report(data, kind, folder):
    trust = {"trust": {"trust_anchors": (folder / "root.pem").read_text()}}
    with c2pa.Reader(kind, io.BytesIO(data), context=c2pa.Context.from_dict(trust)) as reader:
        return json.loads(reader.json())


@pytest.mark.parametrize(("kind", "quality"), FORMATS)
def test_a_file_is_marked_as_generated_and_keeps_its_settings_and_pixels(load, tmp_path, kind, quality):
    made = record(prompt="a ring" + "é" * 30_000)
    data = file_of(kind, quality, made, load())
    found = report(data, kind, tmp_path)
    assert found["validation_state"] == "Trusted"
    (manifest,) = found["manifests"].values()
    (action,) = next(each for each in manifest["assertions"] if "actions" in each["label"])["data"]["actions"]
    assert action["action"] == "c2pa.created"
    assert action["digitalSourceType"].endswith("/trainedAlgorithmicMedia")
    (tmp_path / "file").write_bytes(data)
    assert read_record(tmp_path / "file") == made
    assert np.array_equal(decoded(data, kind), decoded(file_of(kind, quality), kind))
    assert report(data.replace(b"a ring", b"a king"), kind, tmp_path)["validation_state"] == "Invalid"


@pytest.mark.parametrize(
    "make",
    [
        lambda: ec.generate_private_key(ec.SECP384R1()),
        lambda: ec.generate_private_key(ec.SECP521R1()),
        lambda: rsa.generate_private_key(65537, 2048),
        ed25519.Ed25519PrivateKey.generate,
    ],
)
def test_each_kind_of_key_signs_from_several_threads(load, tmp_path, make):
    key = make()
    delivery = load({"IMPASTO_C2PA_KEY": key_text(key)}, key=key)
    with ThreadPoolExecutor(4) as pool:
        files = list(pool.map(lambda _: file_of("png", delivery=delivery), range(4)))
    assert [report(data, "png", tmp_path)["validation_state"] for data in files] == ["Trusted"] * 4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(variables={"IMPASTO_C2PA_CERT": ""}), "IMPASTO_C2PA_CERT is not set"),
        (dict(variables={"IMPASTO_C2PA_CERT": __file__}), "holds no certificates"),
        (dict(variables={"IMPASTO_C2PA_KEY": "secret"}), "cannot read the file that IMPASTO_C2PA_KEY names"),
        (dict(variables={"IMPASTO_C2PA_KEY": "-----BEGIN secret"}), "must hold a private key"),
        (dict(variables={"IMPASTO_C2PA_KEY": key_text(new_key())}), "is not the key of the first certificate"),
        (dict(variables={"IMPASTO_C2PA_TSA_URL": "secret"}), "must be an http or https URL"),
        (dict(key=ec.generate_private_key(ec.SECP256K1())), "must be a P-256"),
        (dict(until=2001), "IMPASTO_C2PA_CERT"),
        (dict(after=["tests.delivery.samples:passes"]), "must be the last filter"),
    ],
)
def test_what_cannot_sign_stops_the_start(load, changes, message):
    with pytest.raises(ConfigError, match=message) as caught:
        load(**changes)
    assert "secret" not in str(caught.value)


def test_a_self_signed_certificate_is_valid_and_not_trusted(load, tmp_path):
    data = file_of("png", delivery=load(is_self_signed=True))
    assert report(data, "png", tmp_path)["validation_state"] == "Valid"


def test_a_named_timestamp_authority_is_asked_at_the_start(load):
    asked = []

    class Broken(BaseHTTPRequestHandler):
        def do_POST(self):
            asked.append(self.headers["Content-Type"])
            self.send_error(503)

    with HTTPServer(("127.0.0.1", 0), Broken) as server, ThreadPoolExecutor(1) as pool:
        pool.submit(server.serve_forever, 0.01)
        try:
            with pytest.raises(ConfigError, match=r"cannot sign with .* IMPASTO_C2PA_TSA_URL"):
                load({"IMPASTO_C2PA_TSA_URL": f"http://127.0.0.1:{server.server_port}", "NO_PROXY": "127.0.0.1"})
        finally:
            server.shutdown()
    assert set(asked) == {"application/timestamp-query"}
