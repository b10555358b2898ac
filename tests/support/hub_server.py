"""A Hub on loopback, and the functions of a worker process whose HF_ENDPOINT it is.

The Hugging Face libraries read HF_ENDPOINT on import, so this module imports none of them.
"""

import hashlib
import json
import os
import re
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import import_module
from urllib.parse import unquote, urlsplit

DROP_CONNECTION = 0  # in place of a status
_FILE_URL = re.compile(r"/(?:datasets/)?([^/]+/[^/]+)/resolve/([^/]+)/(.+)")
_API_URL = re.compile(r"/api/\w+/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)(/.+)?)?")


class HubServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _HubHandler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}  # by name: the files of each commit, oldest first
        self.refs = {}  # by repository name and branch or tag: a commit
        self.failures = {}  # by a pattern of the URL: a status and an X-Error-Code
        self.requested_paths = []

    def commit_files(self, name, files):
        commits = self.repositories.setdefault(name, {})
        commit = hashlib.sha1(f"{name} {len(commits)}".encode()).hexdigest()
        commits[commit] = files
        return commit

    def commit_directory(self, name, directory, ref=None):
        commit = self.commit_files(name, {path.name: path.read_bytes() for path in directory.iterdir()})
        if ref:
            self.refs[name, ref] = commit
        return commit


class _HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        request_body = unquote(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        self.server.requested_paths.append(path)
        for pattern, (status, error_code) in self.server.failures.items():
            if re.search(pattern, path):
                if status != DROP_CONNECTION:
                    self._respond(status, headers={"X-Error-Code": error_code})
                return
        if match := _FILE_URL.fullmatch(path):
            (name, revision, filename), operation = match.groups(), "resolve"
        else:
            match = _API_URL.fullmatch(path)
            name, operation, revision, filename = match.groups() if match else [None] * 4
        commits = self.server.repositories.get(name)
        if commits is None:
            self._respond(404, headers={"X-Error-Code": "RepoNotFound"})
            return
        commit = list(commits)[-1] if revision in (None, "main") else revision
        commit = self.server.refs.get((name, revision), commit)
        if commit not in commits:
            self._respond(404, headers={"X-Error-Code": "RevisionNotFound"})
            return
        files, headers = commits[commit], {"X-Repo-Commit": commit}
        entries = [
            {"type": "file", "path": key, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
            for key, content in files.items()
        ]
        if filename and filename not in files:
            self._respond(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        elif operation == "resolve":
            self._respond(200, files[filename], headers | {"ETag": hashlib.sha1(files[filename]).hexdigest()})
        elif operation == "tree":
            self._respond(200, json.dumps(entries).encode())
        elif operation == "paths-info":
            self._respond(
                200, json.dumps([entry for entry in entries if entry["path"] in request_body]).encode()
            )
        else:
            self._respond(200, json.dumps({"id": name, "sha": commit}).encode())

    do_HEAD = do_POST = do_GET

    def _respond(self, status, content=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass


def configure_worker(endpoint, cache_directory):
    for name in [name for name in os.environ if name.startswith("HF_")]:
        del os.environ[name]
    os.environ.update(
        HF_ENDPOINT=endpoint,
        HF_HOME=str(cache_directory),
        HF_HUB_DISABLE_PROGRESS_BARS="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        HF_UPDATE_DOWNLOAD_COUNTS="0",  # it would contact another host, as USE_PARQUET_EXPORT would
        NO_PROXY="127.0.0.1",
    )
    import_module("datasets.config").USE_PARQUET_EXPORT = False
    time.sleep = lambda seconds: None  # between retries


def invoke_command(package, arguments, working_directory, is_offline):
    """Return the exit code, standard output and standard error of a command."""
    os.chdir(working_directory)
    os.environ["FACTLAB_CACHE"] = str(working_directory / "cache")
    for module_name in ("huggingface_hub.constants", "datasets.config"):
        import_module(module_name).HF_HUB_OFFLINE = is_offline
    import_module("transformers")  # or the first command could import it without torch
    app = import_module(f"factlab.{package}.cli").app
    result = import_module("typer.testing").CliRunner().invoke(app, arguments, catch_exceptions=False)
    return result.exit_code, result.stdout, result.stderr
