"""A Python index and an npm registry on loopback, behind a private CA, each with one tiny package."""

import base64
import hashlib
import io
import json
import ssl
import tarfile
import threading
import zipfile
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import trustme

from support import probe_child, providers

WHEEL_NAME = "fake_server-1.0.0-py3-none-any.whl"
TARBALL_PATH = "/fake-server/-/fake-server-1.0.0.tgz"
NPM_MANIFEST = {"name": "fake-server", "version": "1.0.0", "bin": {"fake-server": "main.js"}}
NPM_SERVER = {"command": "npx -y fake-server@1.0.0", "bin": "fake-server", "lock": "package-lock.json"}


def _wheel():
    info = "fake_server-1.0.0.dist-info"
    files = {
        "fake_server.py": Path(probe_child.__file__).read_text(),
        f"{info}/METADATA": "Metadata-Version: 2.1\nName: fake-server\nVersion: 1.0.0\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": "[console_scripts]\nfake-server = fake_server:main\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{name},,\n" for name in [*files, f"{info}/RECORD"])
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return buffer.getvalue()


def _tarball():
    manifest = {**NPM_MANIFEST, "scripts": {"postinstall": "touch script-ran"}}
    files = {"package.json": json.dumps(manifest), "main.js": "#!/usr/bin/env node\nconsole.log('hello')"}
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(f"package/{name}")
            member.size, member.mode = len(text), 0o666
            archive.addfile(member, io.BytesIO(text.encode()))
    return buffer.getvalue()


WHEEL, TARBALL = _wheel(), _tarball()


@dataclass
class Index:
    """Downloads wait while `gate` is clear."""

    ca_file: Path
    url: str = ""
    downloads: list = field(default_factory=list)
    gate: threading.Event = field(default_factory=threading.Event)

    @property
    def settings(self):
        urls = {"BOX_PIP_INDEX_URL": f"{self.url}/simple", "BOX_NPM_REGISTRY": self.url}
        return urls | {"BOX_CA_FILE": str(self.ca_file)}


@contextmanager
def tls_server(handler, ca_file):
    """Serves `https://localhost:<port>`, which it gives, under a new CA that it writes to `ca_file`."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("localhost").configure_cert(context)
    authority.cert_pem.write_to_path(ca_file)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"https://localhost:{server.server_port}"
        finally:
            server.shutdown()


class Quiet(BaseHTTPRequestHandler):
    def reply(self, status, body, kind):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


@contextmanager
def open_index(home):
    index = Index(home / "index-ca.pem")
    index.gate.set()

    class Handler(Quiet):
        def do_GET(self):
            if self.path == "/simple/fake-server/":
                return self.reply(200, f'<a href="/{WHEEL_NAME}">{WHEEL_NAME}</a>'.encode(), "text/html")
            if self.path == "/fake-server":
                release = {**NPM_MANIFEST, "dist": {"tarball": index.url + TARBALL_PATH}}
                listing = {"name": "fake-server", "versions": {"1.0.0": release}}
                return self.reply(200, json.dumps(listing).encode(), "application/json")
            if not (body := {f"/{WHEEL_NAME}": WHEEL, TARBALL_PATH: TARBALL}.get(self.path)):
                return self.reply(404, b"", "text/plain")
            index.downloads.append(self.path)
            index.gate.wait(120)
            return self.reply(200, body, "application/octet-stream")

        do_HEAD = do_GET

    with tls_server(Handler, index.ca_file) as index.url:
        try:
            yield index
        finally:
            index.gate.set()


def write_python_provider(home, wheel=WHEEL, **changes):
    directory = providers.write_provider(home, tools=probe_child.TOOLS, **changes)
    digest = hashlib.sha256(wheel).hexdigest()
    (directory / "requirements.txt").write_text(f"fake-server==1.0.0 \\\n    --hash=sha256:{digest}\n")
    return directory


def write_npm_provider(home, tarball=TARBALL):
    directory = providers.write_provider(home, server=NPM_SERVER)
    root = {"dependencies": {"fake-server": "1.0.0"}}
    package = {"version": "1.0.0", "bin": {"fake-server": "main.js"}, "hasInstallScript": True}
    package["integrity"] = "sha512-" + base64.b64encode(hashlib.sha512(tarball).digest()).decode()
    lock = {"lockfileVersion": 3, "packages": {"": root, "node_modules/fake-server": package}}
    (directory / "package.json").write_text(json.dumps(root))
    (directory / "package-lock.json").write_text(json.dumps(lock))
    return directory
