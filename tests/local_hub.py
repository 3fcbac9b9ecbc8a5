"""A hub on the loopback interface, which serves folders to the real client through the routes that it asks for."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants
from tiny import contents

_API = re.compile(r"/api/(?:models|datasets)/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)(?:/(.*))?)?")
_FILE = re.compile(r"(?:/datasets)?/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


def sha1(data):
    return hashlib.sha1(data).hexdigest()


class LocalHub(ThreadingHTTPServer):
    def __init__(self, cache, monkeypatch):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.downloaded = {}, set()
        self.stale_commit = None  # what a mirror whose records lag behind its files says that a branch is at
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", url)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, name, folder, branch="main"):
        files = contents(folder)
        commit = sha1(repr(sorted(files.items())).encode())
        self.commits[name, branch] = self.commits[name, commit] = (commit, files)

    def server_close(self):
        self.shutdown()
        super().server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        api, file = _API.fullmatch(path), _FILE.fullmatch(path)
        key = (api[1], api[3] or "main") if api else file and (file[1], file[2])
        if key not in self.server.commits:
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        commit, files = self.server.commits[key]
        if api and api[2] == "tree":
            names = [name for name in files if name.startswith(api[4] or "")]
            entries = [{"type": "file", "path": n, "size": len(files[n]), "oid": sha1(files[n])} for n in names]
            if "recursive=true" not in self.path.lower():
                depth = api[4].count("/") + 1 if api[4] else 0
                below = {"/".join(name.split("/")[: depth + 1]) for name in names if name.count("/") > depth}
                folders = [{"type": "directory", "path": name, "oid": commit} for name in below]
                entries = [entry for entry in entries if entry["path"].count("/") == depth] + folders
            return self.answer(200, {}, json.dumps(entries).encode())
        if api:
            siblings = [{"rfilename": name} for name in files]
            info = {"id": api[1], "sha": self.server.stale_commit or commit, "siblings": siblings}
            if api[3] == commit:
                info["sha"] = commit
            return self.answer(200, {}, json.dumps(info).encode())
        if file[3] not in files:
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if self.command == "GET":
            self.server.downloaded.add(file[3])
        if part := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            return self.answer(206, {}, files[file[3]][int(part[1]) : int(part[2] or 2**62) + 1])
        return self.answer(200, {"X-Repo-Commit": commit, "ETag": f'"{sha1(files[file[3]])}"'}, files[file[3]])

    do_HEAD = do_GET

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass
