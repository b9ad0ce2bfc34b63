"""An image registry on loopback, which can hold a layer back."""

import contextlib
import dataclasses
import http.server
import json
import random
import threading

from tests.support.box import free_port
from tests.support.images import digest, tar

MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"
CONFIG = "application/vnd.docker.container.image.v1+json"
LAYER = "application/vnd.docker.image.rootfs.diff.tar.gzip"
EXTRA_LAYERS = 3
EXTRA_LAYER_BYTES = 200_000


def _descriptor(kind, data):
    return {"mediaType": kind, "size": len(data), "digest": digest(data)}


class Registry:
    def __init__(self):
        self.port, self.documents, self.last_layers, self.held = free_port(), {"/v2/": (CONFIG, b"{}")}, {}, set()
        self.is_holding, self.is_released = threading.Event(), threading.Event()
        self.server = http.server.ThreadingHTTPServer(("127.0.0.1", self.port), _Handler)
        self.server.registry = self
        threading.Thread(target=self.server.serve_forever, args=[0.05], daemon=True).start()

    def publish(self, image, repository="llm", tag="1"):
        """A copy of the image, with more layers that no other has. Publishing a tag again moves it."""
        noise = random.Random(f"{repository}:{tag}:{len(self.documents)}")
        extra = [tar({f"opt/layer-{number}": noise.randbytes(EXTRA_LAYER_BYTES)}) for number in range(EXTRA_LAYERS)]
        name = f"127.0.0.1:{self.port}/{repository}:{tag}"
        copy = dataclasses.replace(image, name=name, layers=[*image.layers, *extra])
        config, blobs = copy.config(), copy.blobs()
        parts = {"config": _descriptor(CONFIG, config), "layers": [_descriptor(LAYER, blob) for blob in blobs]}
        manifest = json.dumps({"schemaVersion": 2, "mediaType": MANIFEST, **parts}).encode()
        for reference in (tag, digest(manifest)):
            self.documents[f"/v2/{repository}/manifests/{reference}"] = MANIFEST, manifest
        for blob in (config, *blobs):
            self.documents[f"/v2/{repository}/blobs/{digest(blob)}"] = "application/octet-stream", blob
        self.last_layers[name] = blobs[-1]
        return copy

    def hold(self, image):
        """Its last layer stops halfway until `release`. `is_holding` is set once a pull has come that far."""
        self.is_released.clear()
        self.is_holding.clear()
        self.held.add(self.last_layers[image.name])

    def release(self):
        self.held.clear()
        self.is_released.set()

    def close(self):
        self.release()
        self.server.shutdown()
        self.server.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    UNKNOWN = "application/json", b'{"errors": [{"code": "MANIFEST_UNKNOWN", "message": "manifest unknown"}]}'

    def handle(self):
        with contextlib.suppress(ConnectionError):
            if self.rfile.peek(1)[:1].isalpha():  # a client tries TLS first
                super().handle()

    def do_HEAD(self):
        documents = self.server.registry.documents
        kind, data = documents.get(self.path, self.UNKNOWN)
        self.send_response(200 if self.path in documents else 404)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(data)))
        self.send_header("Docker-Content-Digest", digest(data))
        self.end_headers()
        return data

    def do_GET(self):
        registry, data = self.server.registry, self.do_HEAD()
        self.wfile.write(data[: len(data) // 2])
        if data in registry.held:
            registry.is_holding.set()
            registry.is_released.wait()
        self.wfile.write(data[len(data) // 2 :])

    def log_message(self, *_):
        pass
