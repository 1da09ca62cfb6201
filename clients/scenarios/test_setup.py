import os
import re
import subprocess
import sys
from pathlib import Path

import grpc
import pytest
from harness import BASE_ENVIRONMENT, REPOSITORY_ROOT, TIMEOUT, Driver, Sidecar

from lockusher.v1.stock_pb2 import GetStockRequest
from lockusher.v1.stock_pb2_grpc import StockServiceStub


def create_certificates(directory, subject_alt_name):
    """Returns the paths of a CA's certificate, a certificate that it signed, and that certificate's key."""
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1"
    for arguments in [
        "-subj /CN=ca -out ca.pem -keyout ca.key",
        "-subj /CN=leaf -out leaf.pem -keyout leaf.key -CA ca.pem -CAkey ca.key "
        + f"-addext basicConstraints=CA:FALSE -addext subjectAltName={subject_alt_name}",
    ]:
        subprocess.run(f"{command} {arguments}".split(), cwd=directory, check=True, capture_output=True)
    return [str(directory / file_name) for file_name in ("ca.pem", "leaf.pem", "leaf.key")]


def test_certificate_must_match_the_address(driver, serve_arguments, cleanup, name, tmp_path):
    ca, certificate, key = create_certificates(tmp_path, "DNS:localhost")
    sidecar = cleanup.enter_context(Sidecar(*serve_arguments, "--tls-cert", certificate, "--tls-key", key))
    with Driver(driver.library, sidecar.address, max_attempts=1, LOCKUSHER_TLS_CA=ca) as client:
        assert client.get_error("get_stock", name)["type"] == "SidecarUnavailableError"
    with Driver(
        driver.library, sidecar.address.replace("127.0.0.1", "localhost"), LOCKUSHER_TLS_CA=ca
    ) as client:
        assert client.get_error("get_stock", name)["type"] == "UnknownStockError"


def test_token_and_mutual_tls_from_the_environment(driver, serve_arguments, cleanup, name, tmp_path):
    ca, certificate, key = create_certificates(tmp_path, "IP:127.0.0.1")
    token_file = tmp_path / "token"
    token_file.write_text(f"{name}\nanother-token-of-the-same-sidecar\n")
    arguments = [
        "--tls-cert",
        certificate,
        "--tls-key",
        key,
        "--tls-client-ca",
        ca,
        "--token-file",
        token_file,
    ]
    # Without --redis.
    sidecar = cleanup.enter_context(Sidecar(*serve_arguments[:3], *arguments))
    variables = {"LOCKUSHER_TLS_CA": ca, "LOCKUSHER_CLIENT_CERT": certificate, "LOCKUSHER_CLIENT_KEY": key}
    with Driver(driver.library, sidecar.address, **variables) as client:
        assert client.get_error("lock", name)["type"] == "UnauthenticatedError"
    variables["LOCKUSHER_TOKEN_FILE"] = str(token_file)
    with Driver(driver.library, f"https://{sidecar.address}", **variables) as client:
        client.hold_lock(name).finish()
        assert client.get_error("get_stock", name)["type"] == "StockDisabledError"


@pytest.mark.parametrize(
    ("language", "program", "file_name"),
    [("python", sys.executable, "snippet.py"), ("js", "node", "snippet.mjs")],
)
def test_documented_snippets_run_outside_the_checkout(drivers, sidecar, language, program, file_name):
    directory = Path(os.environ["INSTALL_DIRECTORY"])
    text = "".join((REPOSITORY_ROOT / page).read_text() for page in ("README.md", "docs/clients.md"))
    snippets = re.findall(rf"```{language}\n(import .*?)```", text, re.DOTALL)
    assert snippets
    environment = BASE_ENVIRONMENT | {"LOCKUSHER_ADDRESS": sidecar.address}
    for snippet in snippets:
        (directory / file_name).write_text(snippet)
        stock_id = re.search(r'(?:set_stock|setStock)\("(\w+)"', snippet)[1]
        drivers["python"].call("delete_stock", stock_id)
        subprocess.run([program, file_name], cwd=directory, env=environment, timeout=TIMEOUT, check=True)
        assert drivers["python"].call("get_stock", stock_id)["remaining"] == 9


def test_wheel_contains_the_plain_stubs(drivers, sidecar, name):
    drivers["python"].call("set_stock", name, 5)
    with grpc.insecure_channel(sidecar.address, [("grpc.enable_http_proxy", 0)]) as channel:
        assert StockServiceStub(channel).GetStock(GetStockRequest(stock_id=name)).remaining == 5
