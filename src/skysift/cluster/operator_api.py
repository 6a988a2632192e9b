"""What the Dask operator asks a scheduler over plain HTTP. `dask scheduler --preload` loads this.

Dask's own HTTP port would let anyone in the Kubernetes cluster read the logs and retire workers. This one
only answers questions, and changes nothing.
"""

import json
import time
from http import HTTPStatus
from typing import Any

import click
from distributed import Scheduler
from distributed.diagnostics.plugin import SchedulerPlugin
from tornado.web import Application, RequestHandler


class _Clients(SchedulerPlugin):
    """A cluster is idle while no client is connected. Between its passes, a live run has no tasks either."""

    def __init__(self) -> None:
        self.connected: set[str] = set()
        self.last_left = time.time()

    def add_client(self, scheduler: Scheduler, client: str) -> None:
        self.connected.add(client)

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        self.connected.discard(client)
        self.last_left = time.time()


class _CheckIdle(RequestHandler):
    def get(self) -> None:
        clients = self.settings["clients"]
        self.write({"idle_since": 0 if clients.connected else clients.last_left})


class _WorkersToRetire(RequestHandler):
    def post(self) -> None:
        """Name the least busy workers. The operator deletes their pods, and their tasks run elsewhere."""
        wanted, workers = json.loads(self.request.body)["n"], self.settings["scheduler"].workers.values()
        if wanted > len(workers):  # some pods have not started, so the operator must choose by itself
            self.set_status(HTTPStatus.CONFLICT)
            return
        chosen = sorted(workers, key=lambda worker: (len(worker.processing), worker.nbytes))[:wanted]
        self.write({str(worker.name): {"name": worker.name} for worker in chosen})


@click.command()
@click.option("--operator-address", required=True, help="The host:port to listen on.")
def dask_setup(scheduler: Scheduler, operator_address: str) -> None:
    scheduler.add_plugin(clients := _Clients(), name="skysift-clients")
    routes: Any = [("/api/v1/check_idle", _CheckIdle), ("/api/v1/retire_workers", _WorkersToRetire)]
    host, _, port = operator_address.rpartition(":")
    Application(routes, scheduler=scheduler, clients=clients).listen(int(port), host, max_body_size=1024)
