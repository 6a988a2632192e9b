"""Run the Dask operator for a namespace, with every Service at one port of loopback: NAMESPACE PORT."""

import socket
import sys

import dask_kubernetes.operator.controller  # noqa: F401
import kopf

namespace, port = sys.argv[1:]
resolve = socket.getaddrinfo


def resolve_services(host, asked, *args, **options):
    if str(host).endswith(f".{namespace}"):
        host, asked = "127.0.0.1", int(port)
    return resolve(host, asked, *args, **options)


socket.getaddrinfo = resolve_services
kopf.run(standalone=True, namespaces=[namespace])
