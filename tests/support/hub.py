"""A stand-in for the Hub on loopback, for the real client to talk to."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlparse

from huggingface_hub import ModelCard


class StandInHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits = {}  # repository -> a list of whole trees
        self.private = {}  # by repository
        self.large_files = {}  # what was uploaded through LFS, by SHA-256
        self.refuses_commits = False
        self.may_commit = threading.Event()  # a commit waits for this
        self.may_commit.set()
        self.outages = {}  # a part of a path -> the (status, headers) answers that such requests get first
        self.stalls = {}  # a part of a path -> how many such requests get no answer
        self.xet_refusal = None  # the reason that a request for Xet's token is refused with
        self.requests = []  # (method, path)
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

    def is_down(self, path):
        self.server.requests.append((self.command, path))
        for part, count in self.server.stalls.items():
            if part in path and count:
                self.server.stalls[part] -= 1
                self.rfile.read(1)  # returns when the client hangs up
                return True
        for part, answers in self.server.outages.items():
            if part in path and answers:
                status, headers = answers.pop(0)
                page = b"<html>Bad gateway</html>" if status == 502 else {"error": "try again later"}
                self.answer(page, status, **headers)
                return True
        return False

    def do_GET(self):
        hub, path = self.server, unquote(urlparse(self.path).path)
        if self.is_down(path):
            return None
        if "/xet-write-token/" in path:
            return self.answer({"error": hub.xet_refusal}, 403)
        place = r"(?:(/api/(?:models|datasets))|/datasets)?/([^/]+/[^/]+)"
        match = re.fullmatch(place + r"(?:/(resolve|tree|revision)/[^/]+/?(.*))?", path)
        if not match or match[2] not in hub.commits:
            return self.answer({}, 404, X_Error_Code="RepoNotFound")
        repo, files = match[2], hub.files(match[2])
        if match[3] == "tree":
            listed = [
                {"type": "file", "path": name, "size": len(body), "oid": "0" * 40} for name, body in files.items()
            ]
            folders = {name.rpartition("/")[0] for name in files} - {""}
            listed += [{"type": "directory", "path": name, "oid": "0" * 40} for name in folders]
            below = [entry for entry in listed if entry["path"].startswith(f"{match[4]}/".lstrip("/"))]
            if "recursive=true" not in self.path.lower():
                below = [entry for entry in below if entry["path"].rpartition("/")[0] == match[4]]
            return self.answer(below) if below or not match[4] else self.answer({}, 404, X_Error_Code="EntryNotFound")
        if match[1]:
            details = {"id": repo, "sha": hub.sha(repo), "private": hub.private.get(repo, False)}
            return self.answer(details | {"siblings": [{"rfilename": name} for name in files]})
        if match[4] not in files:
            return self.answer({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=hub.sha(repo))
        body = files[match[4]]
        return self.answer(body, ETag=f'"{hashlib.sha1(body).hexdigest()}"', X_Repo_Commit=hub.sha(repo))

    do_HEAD = do_GET

    def do_PUT(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if not self.is_down(self.path):
            self.server.large_files[hashlib.sha256(body).hexdigest()] = body
            self.answer({})

    def do_POST(self):
        hub, path = self.server, urlparse(self.path).path
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.is_down(path):
            return None
        if path == "/api/repos/create":
            asked = json.loads(body)
            repo = f"{asked.get('organization') or 'user'}/{asked['name']}"
            if repo in hub.commits:  # and its visibility stays as it is
                return self.answer({"error": "You already created this model repo", "url": f"{hub.url}/{repo}"}, 409)
            hub.commits[repo], hub.private[repo] = [], asked.get("visibility") == "private"
            return self.answer({"url": f"{hub.url}/{repo}"})
        if path == "/api/validate-yaml":
            license = ModelCard(json.loads(body)["content"]).data.license
            if license not in (None, "mit", "apache-2.0", "other"):
                return self.answer({"errors": [{"message": '"license" must be one of [apache-2.0, mit, ...]'}]}, 400)
            return self.answer({})
        if path.endswith(".git/info/lfs/objects/batch"):
            objects = json.loads(body)["objects"]
            for entry in objects:
                if entry["oid"] not in hub.large_files:
                    entry["actions"] = {"upload": {"href": f"{hub.url}/storage/{entry['oid']}"}}
            return self.answer({"transfer": "basic", "objects": objects})
        repo, action = re.fullmatch(r"/api/\w+/([^/]+/[^/]+)/([\w-]+)/.*", path).groups()
        if action == "paths-info":
            files, asked = hub.files(repo), parse_qs(body.decode())["paths"]
            found = [name for name in asked if name in files]
            return self.answer([{"type": "file", "path": n, "size": len(files[n]), "oid": "0" * 40} for n in found])
        if action == "preupload":
            listed = json.loads(body)["files"]
            for file in listed:
                is_large = file["path"].endswith((".safetensors", ".pt", ".pth", ".bin"))  # as in .gitattributes
                file.update(uploadMode="lfs" if is_large else "regular", shouldIgnore=False)
            return self.answer({"files": listed})
        hub.may_commit.wait(20)
        if hub.refuses_commits:
            return self.answer({"error": "quota exceeded"}, 403)
        tree = dict(hub.files(repo))
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                tree[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "lfsFile":
                tree[line["value"]["path"]] = hub.large_files[line["value"]["oid"]]
        hub.commits[repo].append(tree)
        return self.answer({"commitUrl": f"{hub.url}/{repo}/commit/{hub.sha(repo)}", "commitOid": hub.sha(repo)})
