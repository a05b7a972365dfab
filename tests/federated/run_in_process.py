"""Run the Flower app in this process, in the working directory that test_federated.py prepares.

A SuperLink and its SuperNodes start a process per message, which takes minutes.
"""

import json
from pathlib import Path

from flwr.app import Context, RecordDict
from flwr.supercore import telemetry
from flwr.supercore.task_identity import TaskIdentity
from softbio_federated import client, server

from softbio.errors import SoftbioError


class InProcessGrid:
    """Delivers each message to the client app, with the label file of its node."""

    def __init__(self, label_paths, run_config):
        self.label_paths, self.run_config, self.replies = label_paths, run_config, []

    def get_node_ids(self):
        return range(len(self.label_paths))

    def push_messages(self, messages):
        for index, message in enumerate(messages, len(self.replies)):
            message.metadata.__dict__["_message_id"] = str(index)
            node_id = message.metadata.dst_node_id
            node_config = {"labels": self.label_paths[node_id]}
            context = Context(1, node_id, node_config, RecordDict(), self.run_config)
            self.replies.append(client.app(message, context))
            yield str(index)

    def pull_messages(self, message_ids):
        return [self.replies[int(message_id)] for message_id in message_ids]


def run_app(label_paths, output_directory):
    run_config = {"labels": "coordinator.csv", "out": output_directory, "recipe": "toy.toml"}
    run_config |= {"rounds": 2, "sites": len(label_paths), "round-timeout": 60}
    grid = InProcessGrid(label_paths, run_config)
    server.app(grid, Context(1, 0, {}, RecordDict(), run_config))
    return [reply.content for reply in grid.replies]


assert telemetry.FLWR_TELEMETRY_ENABLED == "0"
TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
replies = run_app(["site-0.csv", "site-1.csv"], "model")
results = {
    "records": [sorted(reply) for reply in replies],
    "metrics": [dict(reply["metrics"]) for reply in replies],
}
try:
    run_app(["site-0.csv", "secret-name.csv"], "failed")
except SoftbioError as error:
    results["error"] = str(error)
Path("results.json").write_text(json.dumps(results))
