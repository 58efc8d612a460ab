"""`tensorflow_model_server`'s flags, which are translated into those of `inferry serve`."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from inferry.cli.flags import PATH
from inferry.cli.triton_flags import IGNORED, TritonCommand

# They tune what Inferry doesn't have, or does its own way.
_IGNORED = re.compile(
    r"""--(
        enable_(batching|model_warmup|profiler|signature_method_name_check|grpc_healthcheck_service)
        | enable_per_model_batching_parameters | (batching_parameters|monitoring_config)_file
        | rest_api_(num_threads|timeout_in_ms|enable_cors_support) | flush_filesystem_caches
        | grpc_(channel_arguments|max_threads) | num_(load|unload)_threads | max_num_load_retries
        | load_retry_interval_micros | per_process_gpu_memory_fraction | xla_\w+
        | num_request_iterations_for_warmup | tensorflow_inter_op_parallelism
        | allow_version_labels_for_unavailable_models | remove_unused_fields_from_bundle_metagraph
    )""",
    re.VERBOSE,
)
# To go on without these would leave a server open or unreachable, or change its answers.
_REFUSED = {
    "--ssl_config_file": "Use --tls-cert and --tls-key.",
    "--use_alts_credentials": "Use --api-key and --tls-cert.",
    "--grpc_socket_path": "Use --port.",
    "--platform_config_file": "Give the model a config.pbtxt.",
    "--saved_model_tags": "Write the parameter TF_GRAPH_TAG in the model's config.pbtxt.",
}
_MODEL_FLAGS = ("--model_base_path", "--model_config_file")
_PORT = click.IntRange(0, 65535)
_DEFAULTS = {"grpc_port": 8500, "http_port": 8501}
_BATCH_SIZE = 64  # as for a lone file. Triton's 4 would cut most requests into many batches

FLAGS = [
    click.Option(["--model_base_path"]),
    click.Option(["--model_name"], default="default"),
    click.Option(["--model_config_file"], type=PATH),
    click.Option(["--port"], type=_PORT),
    click.Option(["--rest_api_port"], type=_PORT),
    click.Option(["--file_system_poll_wait_seconds"], type=float, default=1),
    click.Option(["--model_config_file_poll_wait_seconds"], type=float, default=0),
    click.Option(["--tensorflow_intra_op_parallelism"], type=int, default=0),
    click.Option(["--tensorflow_session_parallelism"], type=int, default=0),
]


class ServeCommand(TritonCommand):
    """TF Serving's flags count only beside one that names its models: `--port` is its gRPC port."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not any(word.partition("=")[0] in _MODEL_FLAGS for word in args):
            return super().parse_args(ctx, args)
        own = click.Command("serve", params=[*FLAGS], add_help_option=False).make_context(
            ctx.info_name,
            [word for word in args if not _is_passed_over(ctx, word)],
            ctx.parent,
            ignore_unknown_options=True,
            allow_extra_args=True,
        )
        rest = super().parse_args(ctx, [*_translated(ctx, own.params), *own.args])
        if ctx.params["ray"] is not None:
            ctx.fail("On Ray, give a --model-repository in place of TF Serving's flags.")
        for name, port in _DEFAULTS.items():
            if ctx.get_parameter_source(name) is ParameterSource.DEFAULT:
                ctx.params[name] = port
        return rest


def _is_passed_over(ctx: click.Context, word: str) -> bool:
    name, equals, value = word.partition("=")
    if name in _REFUSED and not (equals and value in ("", "false", "serve")):
        ctx.fail(f"{name} isn't supported, and can't be passed over. {_REFUSED[name]}")
    if is_ignored := bool(_IGNORED.fullmatch(name)):
        ctx.meta.setdefault(IGNORED, []).append(name)
    return is_ignored or name in _REFUSED


def _translated(ctx: click.Context, given: dict[str, Any]) -> list[str]:
    poll = max(0, given["file_system_poll_wait_seconds"])
    reread = max(0, given["model_config_file_poll_wait_seconds"])
    threads = given["tensorflow_intra_op_parallelism"] or given["tensorflow_session_parallelism"]
    seconds = min(filter(None, [poll, reread]), default=None)
    flags = {
        "--model-repository": _repository(ctx, given, poll, reread),
        "--model-control-mode": "poll" if seconds else None,
        "--repository-poll-secs": seconds,
        "--backend-config": f"default-max-batch-size={_BATCH_SIZE}",
        "--grpc-port": given["port"],
        "--http-port": given["rest_api_port"],
        "--allow-http": "false" if given["rest_api_port"] == 0 else None,
        "--threads": threads if threads > 0 else None,
    }
    return [f"{name}={value}" for name, value in flags.items() if value is not None]


def _repository(ctx: click.Context, given: dict[str, Any], poll: float, reread: float) -> Path:
    from inferry.repository.tfserving import model_list

    read = partial(model_list.sole_model, given["model_name"], given["model_base_path"] or "")
    if file := given["model_config_file"]:
        read = partial(model_list.read_model_list, file)
        if given["model_base_path"]:  # which TF Serving's Docker image always passes
            ctx.meta.setdefault(IGNORED, []).append("Beside --model_config_file, --model_base_path")
    return ctx.with_resource(model_list.linked_repository(read, poll, reread))
