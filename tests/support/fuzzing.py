"""A seeded schemathesis run against a server of the tests' own, which may fetch from no host."""

import subprocess
import sys
from pathlib import Path

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


def assert_keeps_to_its_schema(server, folder, examples=15):
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json", "--checks", CHECKS]
    command += ["--seed=7", f"--max-examples={examples}", "--phases=examples,fuzzing", "--request-timeout=120"]
    command += ["--generation-database=none", "--suppress-health-check=all"]
    command += [f"--header={name}: {value}" for name, value in server.headers.items()]
    result = subprocess.run(command, capture_output=True, text=True, cwd=folder)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Traceback" not in server.log
