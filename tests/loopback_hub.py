"""A Hub on this machine, which misbehaves on request."""

import base64
import hashlib
import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Hub(ThreadingHTTPServer):
    """Serves `folder` as org/tiny, as org/gated with the token, and as the data set org/texts.

    Each download of weights takes the next of `faults`: a status, "drop", "flip", "hang", "limit" or "expire".
    """

    token = "hf_madeUpForThisTest"

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.faults, self.downloads, self.commit = folder, [], [], "a" * 40
        self.private, self.blobs, self.card = None, {}, None
        self.card_fault = None  # why a model card is refused
        self.url, self.closing = f"http://127.0.0.1:{self.server_port}", threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", sent=None, **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(body[:sent] if self.command != "HEAD" else b"")

    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        if path == "/expired":
            self.reply(403)
        elif not re.search("org/(tiny|gated|texts)/", f"{path}/"):
            self.reply(404, X_Error_Code="RepoNotFound")
        elif path.endswith("/refs"):
            self.reply(200, json.dumps({"branches": [{"name": "main", "targetCommit": hub.commit}]}).encode())
        elif "/tree/" in path and self.headers["User-Agent"].startswith("llama"):
            oids = {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in hub.folder.iterdir()}
            self.reply(200, json.dumps([{"type": "file", "path": x, "oid": oid} for x, oid in oids.items()]).encode())
        elif path.startswith("/api/"):
            files = [{"rfilename": str(x.relative_to(hub.folder))} for x in hub.folder.rglob("*") if x.is_file()]
            self.reply(
                200,
                json.dumps(
                    {
                        "id": "org/tiny",
                        "sha": hub.commit,
                        "siblings": files,
                        "private": hub.private,
                        "cardData": hub.card,
                    }
                ).encode(),
            )
        elif "gated" in path and self.headers["Authorization"] != f"Bearer {hub.token}":
            self.reply(401, X_Error_Code="GatedRepo")
        elif not (hub.folder / path.split("/resolve/")[1].partition("/")[2]).is_file():
            self.reply(404, X_Error_Code="EntryNotFound")
        else:
            self.send_file(path.split("/resolve/")[1].partition("/")[2])

    do_HEAD = do_GET

    def do_PUT(self):
        self.server.blobs[self.path[1:]] = self.rfile.read(int(self.headers["Content-Length"]))
        self.reply(200)

    def do_POST(self):
        """Uploads, by the protocol of Git LFS."""
        hub, body, answer = self.server, self.rfile.read(int(self.headers["Content-Length"])), {}
        if self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.reply(401, b'{"error": "Invalid credentials"}')
        if self.path == "/api/repos/create":
            asked, answer = json.loads(body), {"url": f"{hub.url}/org/tiny"}
            if hub.private is not None:
                return self.reply(409, json.dumps(answer).encode())
            hub.private = asked.get("private") or asked.get("visibility") == "private"
        elif self.path == "/api/validate-yaml" and hub.card_fault:
            return self.reply(400, json.dumps({"errors": [{"message": hub.card_fault}]}).encode())
        elif "/preupload/" in self.path:
            modes = {x["path"]: "lfs" if x["path"].endswith(".tbm") else "regular" for x in json.loads(body)["files"]}
            answer = {"files": [{"path": x, "uploadMode": mode, "shouldIgnore": False} for x, mode in modes.items()]}
        elif self.path.endswith("/objects/batch"):
            asked = json.loads(body)["objects"]
            answer = {"objects": [x | {"actions": {"upload": {"href": f"{hub.url}/{x['oid']}"}}} for x in asked]}
        elif "/commit/" in self.path:
            for item in [json.loads(line)["value"] for line in body.splitlines()][1:]:
                data = hub.blobs[item["oid"]] if "oid" in item else base64.b64decode(item["content"])
                (hub.folder / item["path"]).write_bytes(data)
            answer = {"commitUrl": f"{hub.url}/org/tiny/commit/{hub.commit}", "commitOid": hub.commit}
        self.reply(200, json.dumps(answer).encode())

    def send_file(self, name):
        hub, data = self.server, (self.server.folder / name).read_bytes()
        large = name.endswith(".safetensors")
        etag = hashlib.sha256(data) if large else hashlib.sha1(b"blob %d\0" % len(data) + data)
        first, _, last = self.headers.get("Range", "0-").removeprefix("bytes=").partition("-")
        body, fault = data[int(first) : int(last) + 1 if last else None], None
        if large and self.command == "GET" and not last:
            hub.downloads.append((name, int(first)))
            fault = hub.faults.pop(0) if hub.faults else None
        if isinstance(fault, int):
            return self.reply(fault, Retry_After=0)
        if fault == "limit":
            return self.reply(429, RateLimit='"resolvers";r=0;t=1')
        if fault == "expire":
            return self.reply(302, Location="/expired")
        if isinstance(fault, threading.Barrier):
            fault.wait(20)
        if fault == "flip":
            body = body[:-1] + bytes([body[-1] ^ 1])
        sent = len(body) // 3 if fault in ("drop", "hang") else None
        self.reply(206 if "Range" in self.headers else 200, body, sent, ETag=etag.hexdigest(), X_Repo_Commit=hub.commit)
        if fault == "hang":
            hub.closing.wait(120)
