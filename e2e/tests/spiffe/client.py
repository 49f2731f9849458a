"""py-spiffe and PyJWT, as an application would use them. Each line of input gets one of JSON."""

import json
import socket
import ssl
import sys
import tempfile
import urllib.request
from collections.abc import Callable

import jwt
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from spiffe import JwtSvid, WorkloadApiClient, X509Source

Answer = dict[str, object]


def fetch(address: str) -> Callable[[str], Answer]:
    """Makes all five calls, for the audience that is asked."""
    client = WorkloadApiClient(address)

    def answer(audience: str) -> Answer:
        svid = client.fetch_x509_svid()
        domain = svid.spiffe_id.trust_domain
        token = client.fetch_jwt_svid({audience}).token
        keys = client.fetch_jwt_bundles().get_bundle_for_trust_domain(domain)
        return {
            "x509": str(svid.spiffe_id),
            "domains": sorted(str(it.trust_domain) for it in client.fetch_x509_bundles().bundles),
            "verified": str(JwtSvid.parse_and_validate(token, keys, {audience}).spiffe_id),
            "validated": str(client.validate_jwt_svid(token, audience).spiffe_id),
        }

    return answer


def dial(address: str) -> Callable[[str], Answer]:
    """Connects to a port on loopback, with what one source that stays open has at that moment."""
    source = X509Source(socket_path=address)

    def answer(port: str) -> Answer:
        current = source.get_x509_context()
        svid = current.default_svid
        bundle = current.x509_bundle_set.get_bundle_for_trust_domain(svid.spiffe_id.trust_domain)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        context.load_verify_locations(cadata=b"".join(it.public_bytes(Encoding.DER) for it in bundle.x509_authorities))
        with tempfile.NamedTemporaryFile() as file:
            file.writelines(it.public_bytes(Encoding.PEM) for it in svid.cert_chain)
            file.write(svid.private_key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
            file.flush()
            context.load_cert_chain(file.name)
        with context.wrap_socket(socket.create_connection(("127.0.0.1", int(port)))) as connection:
            return {"server": connection.getpeercert()["subjectAltName"], "said": connection.recv(100).decode()}

    return answer


def verify(issuer: str) -> Callable[[str], Answer]:
    """Verifies tokens for the audience `db` as an outsider does, who knows only their issuer."""
    with urllib.request.urlopen(f"{issuer}/.well-known/openid-configuration") as page:
        provider = json.load(page)
    keys = jwt.PyJWKClient(provider["jwks_uri"], cache_jwk_set=False)

    def answer(token: str) -> Answer:
        key = keys.get_signing_key_from_jwt(token).key
        algorithms = provider["id_token_signing_alg_values_supported"]
        return jwt.decode(token, key, algorithms, audience="db", issuer=provider["issuer"])

    return answer


def main() -> None:
    answer = {"fetch": fetch, "dial": dial, "verify": verify}[sys.argv[1]](sys.argv[2])
    for line in sys.stdin:
        try:
            said = answer(line.strip())
        except Exception as error:
            said = {"error": repr(error)}
        print(json.dumps(said), flush=True)


main()
