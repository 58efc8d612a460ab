"""`inferry serve`."""

import logging
import sys

import click

from inferry.cli.flags import taking
from inferry.cli.serve_flags import ServeFlags
from inferry.cli.tfserving_flags import ServeCommand
from inferry.core.errors import InferryError, printable


@click.command(
    cls=ServeCommand, epilog="It also takes TF Serving's flags, such as --model_base_path."
)
@taking(ServeFlags)
def serve(flags: ServeFlags) -> None:
    """Serve models to Triton's and OpenAI's clients, and batched functions as JSON."""
    if flags.ray is None and flags.replicas is not None:
        raise click.UsageError("--replicas needs --ray ADDRESS.")
    try:
        if flags.ray is None:
            _serve_here(flags)
        else:
            from inferry.cli.ray import serve_on_ray

            serve_on_ray(flags)
    except InferryError as error:
        for handler in logging.getLogger("inferry").handlers:  # the cause comes last
            handler.flush()
        flags.announce(printable(f"Error: {error}"), is_fatal=True)
        sys.exit(1)


def _serve_here(flags: ServeFlags) -> None:
    # Imported here, so that the other commands start sooner.
    from inferry.cli.serve_config import read_server_config
    from inferry.server.banner import banner
    from inferry.server.ports import open_ports
    from inferry.server.process import Process
    from inferry.server.startup import Startup

    flags.log_starter()()
    spool, config = flags.spooling(), read_server_config(flags)
    startup = Startup(config)
    addresses = flags.addresses(serves_tensors=startup.serves_tensors)
    if not (addresses.keys() & {"http", "grpc"} or spool):
        raise click.UsageError("With neither HTTP nor gRPC, no one could reach the models.")
    ports = open_ports(addresses, flags.tls())
    access = flags.access(is_local=ports.is_local)
    access.warn_if_open()
    urls = ports.urls() | ({"Spool": str(spool.requests)} if spool else {})

    def announce() -> None:
        flags.announce(banner(startup.models, urls, has_key=bool(access.key)))

    process = Process(startup, ports, access, flags.seconds_to_drain, announce, spool)
    names = ", ".join(model.name for model in startup.models) or "nothing"
    address = urls.get("HTTP") or urls.get("gRPC") or urls["Spool"]
    flags.announce(
        f"Listening on {address}" + ("" if flags.on_demand else f", and loading {names}")
    )
    process.run_until_stopped()
