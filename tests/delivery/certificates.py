"""A certificate chain of the tests' own, in the profile that C2PA asks for."""

from datetime import UTC, datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID


def new_key():
    return ec.generate_private_key(ec.SECP256R1())


def _certificate(name, key, issuer, issuer_key, is_authority, until):
    uses = dict.fromkeys(
        ("content_commitment", "key_encipherment", "data_encipherment", "key_agreement", "crl_sign"), False
    )
    uses |= dict(digital_signature=True, key_cert_sign=is_authority, encipher_only=False, decipher_only=False)
    builder = (
        x509.CertificateBuilder()
        .subject_name(x509.Name.from_rfc4514_string(f"CN={name},O=Tests"))
        .issuer_name(x509.Name.from_rfc4514_string(f"CN={issuer},O=Tests"))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(datetime(2000, 1, 1, tzinfo=UTC))
        .not_valid_after(datetime(until, 1, 1, tzinfo=UTC))
        .add_extension(x509.BasicConstraints(is_authority, None), critical=True)
        .add_extension(x509.KeyUsage(**uses), critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key()), critical=False)
    )
    if not is_authority:
        builder = builder.add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.EMAIL_PROTECTION]), critical=False)
    return builder.sign(issuer_key, hashes.SHA256()).public_bytes(Encoding.PEM)


def key_text(key):
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode()


def write_chain(folder, key=None, until=2999, is_self_signed=False):
    """Writes chain.pem, key.pem and root.pem, and returns the environment that names the first two."""
    key = key or new_key()
    root_key = new_key()
    root = _certificate("root", root_key, "root", root_key, True, 2999)
    if is_self_signed:
        chain = _certificate("signer", key, "signer", key, False, until)
    else:
        chain = _certificate("signer", key, "root", root_key, False, until) + root
    (folder / "root.pem").write_bytes(root)
    (folder / "chain.pem").write_bytes(chain)
    (folder / "key.pem").write_text(key_text(key))
    return {"IMPASTO_C2PA_CERT": str(folder / "chain.pem"), "IMPASTO_C2PA_KEY": str(folder / "key.pem")}
