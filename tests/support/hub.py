"""A stand-in for the Hub on loopback, for the real client to talk to."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse


class StandInHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits = {}  # repository -> a list of whole trees
        self.refuses_commits = False
        threading.Thread(target=self.serve_forever, daemon=True).start()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.server_port}"

    def environment(self, home):
        return {"HF_ENDPOINT": self.url, "HF_TOKEN": "hf_secret_token", "HF_HOME": str(home), "HF_HUB_DISABLE_XET": "1"}

    def files(self, repo):
        return (self.commits.get(repo) or [{}])[-1]

    def sha(self, repo):
        return hashlib.sha1(f"{repo}{len(self.commits[repo])}".encode()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        hub, path = self.server, unquote(urlparse(self.path).path)
        match = re.fullmatch(r"(/api/models)?/([^/]+/[^/]+)(?:/(resolve|tree|revision)/[^/]+/?(.*))?", path)
        if not match or match[2] not in hub.commits:
            return self.answer({}, 404, X_Error_Code="RepoNotFound")
        repo, files = match[2], hub.files(match[2])
        if match[3] == "tree":
            listed = [
                {"type": "file", "path": name, "size": len(body), "oid": "0" * 40} for name, body in files.items()
            ]
            return self.answer([entry for entry in listed if entry["path"].startswith(match[4])])
        if match[1]:
            return self.answer({"id": repo, "sha": hub.sha(repo), "siblings": [{"rfilename": name} for name in files]})
        if match[4] not in files:
            return self.answer({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=hub.sha(repo))
        body = files[match[4]]
        return self.answer(body, ETag=f'"{hashlib.sha1(body).hexdigest()}"', X_Repo_Commit=hub.sha(repo))

    do_HEAD = do_GET

    def do_POST(self):
        hub, path = self.server, urlparse(self.path).path
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if path == "/api/repos/create":
            asked = json.loads(body)
            repo = f"{asked.get('organization') or 'user'}/{asked['name']}"
            hub.commits.setdefault(repo, [])
            return self.answer({"url": f"{hub.url}/{repo}"})
        if path == "/api/validate-yaml":
            return self.answer({})
        repo, action = re.fullmatch(r"/api/models/([^/]+/[^/]+)/(\w+)/.*", path).groups()
        if action == "preupload":
            listed = json.loads(body)["files"]
            return self.answer(
                {"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in listed]}
            )
        if hub.refuses_commits:
            return self.answer({"error": "quota exceeded"}, 403)
        added = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
        hub.commits[repo].append(hub.files(repo) | {file["path"]: base64.b64decode(file["content"]) for file in added})
        return self.answer({"commitUrl": f"{hub.url}/{repo}/commit/{hub.sha(repo)}", "commitOid": hub.sha(repo)})
