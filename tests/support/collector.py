"""An OpenTelemetry collector on loopback. It has a process of its own, since gRPC's threads do not survive a fork."""

import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)


class Collector:
    def __init__(self, folder, port):
        self.folder = folder
        self.address = f"127.0.0.1:{port}"

    def batches(self):
        requests = [ExportTraceServiceRequest.FromString(file.read_bytes()) for file in self.folder.glob("*.otlp")]
        return [batch for request in requests for batch in request.resource_spans]

    def spans(self, trace_id):
        spans = [span for batch in self.batches() for scope in batch.scope_spans for span in scope.spans]
        return [span for span in spans if span.trace_id.hex() == trace_id]


def attributes(message):
    return {each.key: _plain(each.value) for each in message.attributes}


def _plain(value):
    kind = value.WhichOneof("value")
    return [_plain(each) for each in value.array_value.values] if kind == "array_value" else getattr(value, kind)


@contextmanager
def collecting(folder, protocol):
    with subprocess.Popen([sys.executable, "-P", __file__, folder, protocol], stdout=subprocess.PIPE) as process:
        try:
            yield Collector(folder, int(process.stdout.readline()))
        finally:
            process.kill()


def _keep(data):
    draft = Path(sys.argv[1], uuid.uuid4().hex)
    draft.write_bytes(data)
    draft.rename(draft.with_suffix(".otlp"))


def _serve_grpc():
    import grpc
    from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

    class Traces(service.TraceServiceServicer):
        def Export(self, request, context):
            _keep(request.SerializeToString())
            return ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    service.add_TraceServiceServicer_to_server(Traces(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(port, flush=True)
    server.wait_for_termination()


def _serve_http():
    class Traces(BaseHTTPRequestHandler):
        def do_POST(self):
            data = self.rfile.read(int(self.headers["Content-Length"]))
            is_otlp = (self.path, self.headers["Content-Type"]) == ("/v1/traces", "application/x-protobuf")
            if is_otlp:
                _keep(data)
            self.send_response(200 if is_otlp else 404)
            self.end_headers()

    server = HTTPServer(("127.0.0.1", 0), Traces)
    print(server.server_port, flush=True)
    server.serve_forever()


if __name__ == "__main__":
    {"grpc": _serve_grpc, "http/protobuf": _serve_http}[sys.argv[2]]()
