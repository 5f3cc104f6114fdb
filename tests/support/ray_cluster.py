"""Runs a Ray cluster on loopback, one node for each JSON argument, each with folders of its own.

Prints its address. Each line of input is the number of a node to kill, and the end of input stops the cluster.
"""

import json
import os
import sys
from pathlib import Path

import ray._private.node
from ray.cluster_utils import Cluster

# Ray's dashboard process asks cloud metadata addresses where it runs, even with usage reports off. Nothing needs it.
ray._private.node.Node.start_api_server = lambda *_, **__: None

folder, cluster, nodes = Path(sys.argv[1]), Cluster(), []
for number, text in enumerate(sys.argv[2:]):
    settings = json.loads(text)
    variables = {"KERNELLOOP_HOME": str(folder / f"home-{number}"), **settings.pop("env", {})}
    head = {"temp_dir": str(folder / "ray"), "include_dashboard": False} if number == 0 else {}
    before = dict(os.environ)
    os.environ.update(variables)
    nodes.append(cluster.add_node(node_ip_address="127.0.0.1", **head, **settings))
    os.environ.clear()
    os.environ.update(before)
print(f"address {cluster.address}", flush=True)
for line in sys.stdin:
    cluster.remove_node(nodes[int(line)], allow_graceful=False)
    print("removed", flush=True)
cluster.shutdown()
