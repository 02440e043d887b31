"""A local stand-in for the Hugging Face Hub: a name redirects to a file, which is sent in ranges."""

import http.server
import re
from contextlib import suppress
from pathlib import Path


class Hub(http.server.ThreadingHTTPServer):
    def __init__(self, files, port=0):
        super().__init__(("127.0.0.1", port), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.main = "a" * 40
        self.revisions = {self.main: files}  # each from a file's name to its path
        self.sent = 0
        self.fault = None  # what goes wrong...
        self.fault_from = 0  # ...once this many bytes have been sent


class Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()

    def do_GET(self):
        hub = self.server
        known = re.search(r"/(resolve|store)/(\w+)", self.path)
        kind, revision = known.groups() if known else (None, None)
        revision = hub.main if revision == "main" else revision
        name = Path(self.path).name
        if name not in hub.revisions.get(revision, ()):
            return self.reply(404, Content_Length=0)
        path = hub.revisions[revision][name]
        size = path.stat().st_size
        if kind == "resolve":
            linked = {"X_Repo_Commit": revision, "X_Linked_Size": size, "X_Linked_Etag": f'"{size:064x}"'}
            store = f"http://localhost:{hub.server_port}/store/{revision}/{name}"
            return self.reply(302, Location=store, Content_Length=0, **linked)
        with suppress(ConnectionError):
            self.send_file(path, size, hub.fault if hub.sent >= hub.fault_from else None)

    do_HEAD = do_GET

    def send_file(self, path, size, fault):
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        with open(path, "rb") as file:
            if not asked or fault == "no ranges":
                self.reply(200, Content_Length=size)
                return self.connection.sendfile(file)
            first, last = map(int, asked.groups())
            file.seek(0 if fault in ("other range", "other bytes") else first)
            data = file.read(last + 1 - first - (fault == "short"))
        if fault == "other range":
            first, last = 0, last - first
        self.reply(206, Content_Length=len(data), Content_Range=f"bytes {first}-{last}/{size}")
        data = data[:-1] if fault == "cut" else data
        self.server.sent += len(data)
        self.wfile.write(data)
