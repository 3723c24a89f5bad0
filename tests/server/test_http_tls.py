"""HTTPS, and picture URLs behind another address."""

import ssl
import subprocess
import time
from contextlib import suppress

import httpx
import pytest

from tests.support.server import Server, wait_until
from tests.support.stock import decode_picture

PUBLIC = "https://pictures.example/impasto"


@pytest.mark.slow
def test_pictures_come_over_tls_and_their_public_urls_expire(tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", certificate]
    subprocess.run([*command, "-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"], check=True)
    flags = ["--ssl-keyfile", key, "--ssl-certfile", certificate, f"--public-url={PUBLIC}/", "--image-url-ttl=1"]
    trust = ssl.create_default_context(cafile=certificate)
    with (
        Server("demo", "--enforce-eager", *flags, wait=False) as server,
        httpx.Client(base_url=server.url.replace("http", "https"), verify=trust, timeout=300) as client,
    ):

        def is_ready():
            time.sleep(0.2)
            assert server.process.poll() is None, server.log
            with suppress(httpx.TransportError):
                return client.get("/health").is_success

        wait_until(is_ready, 300)
        body = dict(prompt="a red circle", size="64x64", num_inference_steps=2)
        streamed = client.post("/v1/images/generations", json=body | dict(n=10, stream=True, partial_images=1))
        assert streamed.text.count("event: image_generation.completed") == 10

        def fetch_a_new_picture():
            """None if its URL expired first, as it may on a stalled machine."""
            (link,) = client.post("/v1/images/generations", json=body | dict(response_format="url")).json()["data"]
            assert link["url"].startswith(f"{PUBLIC}/v1/")
            answer = client.get(link["url"].removeprefix(PUBLIC))
            return answer if answer.is_success else None

        fetched = wait_until(fetch_a_new_picture)
        assert decode_picture(fetched.content).shape == (64, 64, 3)
        wait_until(lambda: client.get(fetched.url).status_code == 404)
        assert "Traceback" not in server.log
