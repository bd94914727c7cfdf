#!/usr/bin/env python3
"""A node-authorizer plug-in for Hetzner Cloud. docs/tasks/plugin.md explains it.

Hetzner signs nothing for a server. So the proof is only the server's ID, and it counts if the caller's address is that
server's own on one named private network.
"""

import ipaddress
import json
import os
import socketserver
import sys
import threading
import time
import urllib.request
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler
from typing import Any

Json = dict[str, Any]

# A project may make one call a second. All replicas together leave half of that to the cloud controller.
SECONDS_PER_CALL = 2.0 * int(os.environ.get("REPLICAS", "3"))
# How long a listing is used for the servers that are in it.
LISTING_LIFETIME = 30.0
LARGEST_REQUEST = 128 << 10


class Hetzner:
    """One listing of the project's servers, which all requests share, so that no caller can use up the API's quota."""

    def __init__(self, endpoint: str, token: str, network: int) -> None:
        self.endpoint = endpoint
        self.token = token
        self.network = network
        self.lock = threading.Lock()
        self.servers: dict[str, Json] = {}
        self.failure: Exception | None = None
        self.listed_at = -LISTING_LIFETIME
        self.next_listing_at = 0.0

    def get(self, path: str) -> Json:
        request = urllib.request.Request(self.endpoint + path, headers={"Authorization": f"Bearer {self.token}"})
        with urllib.request.urlopen(request, timeout=4) as reply:
            return json.load(reply)

    def find(self, server_id: str, is_enough: Callable[[Json], bool]) -> Json | None:
        """The server, from a new listing if the last one is old or lacks what is needed, and the quota allows it."""
        with self.lock:
            now = time.monotonic()
            server = self.servers.get(server_id)
            is_old = now - self.listed_at > LISTING_LIFETIME
            if (server is None or not is_enough(server) or is_old) and now >= self.next_listing_at:
                self.list_servers()
            server = self.servers.get(server_id)
            if self.failure is not None and (server is None or is_old):
                raise RuntimeError(f"cannot list the servers: {self.failure!r}")
            return server

    def list_servers(self) -> None:
        servers: dict[str, Json] = {}
        page: int | None = 1
        calls = 0
        try:
            while page is not None:
                calls += 1
                reply = self.get(f"/servers?per_page=50&sort=id&page={page}")
                servers.update({str(server["id"]): server for server in reply["servers"]})
                page = reply["meta"]["pagination"]["next_page"]
            self.servers = servers
            self.listed_at = time.monotonic()
            self.failure = None
        except Exception as error:  # Whatever went wrong, the pause below must follow.
            self.failure = error
        self.next_listing_at = time.monotonic() + calls * SECONDS_PER_CALL

    def address(self, server: Json) -> str | None:
        """Its address on our network. Alias addresses are left out, since they move between servers."""
        return next((it["ip"] for it in server["private_net"] if it["network"] == self.network), None)


def public_addresses(server: Json) -> list[str]:
    """The public addresses that the cloud controller gives the Node, which its kubelet wants in its certificate."""
    public = server.get("public_net") or {}
    ipv4, ipv6_range = ((public.get(family) or {}).get("ip") for family in ("ipv4", "ipv6"))
    # A server has a whole /64, and the controller takes the address in it that ends in ::1.
    ipv6 = ipv6_range and str(ipaddress.IPv6Network(ipv6_range, strict=False)[1])
    return [address for address in (ipv4, ipv6) if address]


def verify(cloud: Hetzner, request: Json) -> Json:
    def refuse(reason: str, detail: str) -> Json:
        return {"refusal": {"reason": reason, "detail": detail}}

    server_id = request["proof"].strip()
    if not (server_id.isascii() and server_id.isdigit()):
        return refuse("invalid-proof", "the proof must be the server's ID, from the metadata service")
    asked_at = time.monotonic()
    server = cloud.find(server_id, lambda server: cloud.address(server) == request["caller"])
    # A new server is attached to its network a moment after it starts, so neither of these is final.
    if server is None or cloud.address(server) is None:
        return refuse("machine-not-ready", "Hetzner does not list this server on the cluster's network")
    if cloud.address(server) != request["caller"]:
        # An old listing is no ground for a final answer.
        reason = "wrong-source-address" if cloud.listed_at >= asked_at else "machine-not-ready"
        return refuse(reason, "call from the server's own address on the cluster's network")
    return {"machine": {"id": server_id, "facts": {"network": str(cloud.network)}}}


def lookup(cloud: Hetzner, request: Json) -> Json:
    server_id = request.get("id") or request["providerId"].removeprefix("hcloud://")
    server = cloud.find(server_id, lambda _: True)
    if server is None or server["status"] == "deleting":
        return {"presence": "absent"}
    address = cloud.address(server)
    machine = {
        "id": server_id,
        "name": server["name"].lower(),
        "providerId": f"hcloud://{server_id}",
        "startedAt": server["created"],
        "addresses": [address, *public_addresses(server)] if address else [],
        "facts": {
            "network": str(cloud.network) if address else "",
            "serverType": server["server_type"]["name"],
            "labels": server["labels"],
        },
    }
    return {"presence": "present", "machine": machine}


def check(cloud: Hetzner, _: Json) -> Json:
    cloud.get(f"/networks/{cloud.network}")
    return {}


OPERATIONS = {"/v1/verify": verify, "/v1/lookup": lookup, "/v1/check": check}


class Handler(BaseHTTPRequestHandler):
    cloud: Hetzner

    def do_POST(self) -> None:
        try:
            length = min(int(self.headers["Content-Length"]), LARGEST_REQUEST)
            status, reply = 200, OPERATIONS[self.path](self.cloud, json.loads(self.rfile.read(length)))
        except Exception as error:  # Any status but 200 tells the machine to try again.
            print(f"{self.path}: {error!r}", file=sys.stderr, flush=True)
            status, reply = 503, {}
        body = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Logs no request, since the server's audit log has them all."""


class Server(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True
    request_queue_size = 128


def main() -> None:
    token = os.environ.get("HCLOUD_TOKEN", "").strip()
    network = os.environ.get("HCLOUD_NETWORK", "").strip()
    if not token or not network.isdigit():
        sys.exit("Set HCLOUD_TOKEN to a read-only token, and HCLOUD_NETWORK to the number of the cluster's network.")
    Handler.cloud = Hetzner(os.environ.get("HCLOUD_ENDPOINT", "https://api.hetzner.cloud/v1"), token, int(network))
    path = os.environ.get("PLUGIN_SOCKET", "/plugin/plugin.sock")
    if os.path.exists(path):
        os.unlink(path)
    # The server connects as a member of the pod's group.
    os.umask(0o007)
    Server(path, Handler).serve_forever()


if __name__ == "__main__":
    main()
