"""Connect to a Ray cluster, or start a local one that contacts no other host."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import ray
from ray._private import auto_init_hook, node, ray_constants, services

from softbio.errors import SoftbioError, summarise_error
from softbio.progress import log_message


@contextmanager
def connect_to_cluster(address: str) -> Iterator[None]:
    """Connect to ``address``. "auto" selects the running cluster, or else starts a local one."""
    if "://" in address:
        raise SoftbioError(
            f"--ray {address} is a Ray Client or HTTP address, which Ray Data does not support. "
            "Run the command on a node of the cluster, with --ray auto or --ray HOST:PORT."
        )
    # Otherwise a Ray thread that outlives the shutdown starts a cluster with Ray's defaults.
    auto_init_hook.enable_auto_connect = False
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="0"))
        stack.callback(ray.shutdown)
        try:
            # Ray's own "auto" would also join another command's temporary cluster.
            if address in ("auto", "local"):
                lookup_address = None if address == "auto" else address
                address = services.canonicalize_bootstrap_address(lookup_address) or "local"
            if address == "local":
                log_message("Starting a local Ray cluster.")
                stack.enter_context(_isolate_local_cluster())
            ray.init(address, logging_level=logging.ERROR)
        except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
            raise SoftbioError(
                f"Cannot connect to Ray at {address} ({summarise_error(error)}). "
                "Pass the head node's HOST:PORT, or --ray local to start a new cluster."
            ) from error
        yield


@contextmanager
def _isolate_local_cluster() -> Iterator[None]:
    """Bind a new cluster to loopback, and omit its API server. Both use Ray's private API.

    The API server queries cloud metadata endpoints even with usage statistics and the dashboard
    disabled, and no setting prevents that. Ray Data does not need it.
    """
    with (
        patch.dict(os.environ, {ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        patch.object(node.Node, "start_api_server"),
    ):
        yield
